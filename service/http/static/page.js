// The page's state and event handlers. The service renders every overlay, so the saved image matches the displayed one.

import { buildCurlCommand, buildOutputFilename, fetchModelInfo, fetchPng, fetchResult } from "./api.js";
import { configureControls, renderControls, renderDetectionList, showModelName } from "./controls.js";
import { getById } from "./dom.js";
import { CAPTIONS, renderExplanation } from "./explanation.js";
import { cancelTask, isTaskRunning, runTask } from "./tasks.js";
import { addSelectionListeners, setImageResult, showBoxes, showOverlay } from "./viewport.js";
import {
  DEFAULT_OPTIONS, OVERLAY_SIZE, TRACE_VIEWS, buildViewQuery, getSelectedRank, listViewsFor, resolveSelection,
} from "./views.js";

const MAX_CACHED_OVERLAYS = 40;

/** {file, model, result, overlayCache}. `result` has the unannotated image and every detection, at any threshold. */
let image;
/** {options, overlayResult} of the overlay in the viewport. */
let displayedView;
/** The options in the controls. They differ from `displayedView.options` only while a request is running. */
let requestedOptions;
let clickTarget = "box";

const getThreshold = () => Number(getById("threshold").value);

function countDetections() {
  const threshold = getThreshold();
  return image.result.detections.filter(({ score }) => score >= threshold).length;
}

/** Returns the query that saves the displayed overlay. A small image is upscaled, as in the viewport. */
function buildSaveQuery() {
  const isSmall = Math.max(image.result.width, image.result.height) < OVERLAY_SIZE;
  return { threshold: getThreshold(), ...buildViewQuery(displayedView.options), ...(isSmall && { overlay_size: OVERLAY_SIZE }) };
}

function renderPage() {
  const { model } = image;
  const { options, overlayResult } = displayedView;
  const detectionCount = countDetections();
  const selectedRank = getSelectedRank(options);
  const sampling = overlayResult.pixels?.[0] ?? overlayResult.detections[selectedRank]?.sampling;
  const tracedLayers = TRACE_VIEWS.includes(options.view) ? sampling.layers : [];
  renderControls({ model, options: requestedOptions, detectionCount, tracedLayers, clickTarget });
  renderExplanation({ model, options, overlayResult, detectionCount });
  showBoxes(detectionCount, selectedRank);
  getById("curl-command").textContent = buildCurlCommand(image.file, buildSaveQuery());
  getById("copy-status").textContent = "";
}

function displayView(options, overlayResult) {
  displayedView = { options, overlayResult };
  requestedOptions = options;
  showOverlay(overlayResult, CAPTIONS[options.view], options.view !== "boxes");
  renderPage();
}

/** Copies `file` into memory. A selected File is read from disk for each request, which fails once it is moved or edited. */
async function readFile(file) {
  try {
    return new File([await file.arrayBuffer()], file.name);
  } catch {
    throw new Error("the browser cannot read it. It may have been moved or changed, or be a directory.");
  }
}

function displayImage(file, model, result) {
  const isSameModel = model.digest === image?.model.digest;
  cancelTask("view");
  image = { file, model, result, overlayCache: new Map() };
  showModelName(model);
  if (!isSameModel) configureControls(model);
  renderDetectionList(image, selectTarget);
  getById("drop-zone").hidden = true;
  document.querySelector("main").hidden = false;
  setImageResult(result, model.layers.length > 0);
  displayView({ ...(isSameModel ? displayedView.options : DEFAULT_OPTIONS), view: "boxes", selection: undefined }, result);
}

function openImage(selectedFile) {
  if (!selectedFile) return;
  let file = selectedFile;
  runTask("upload", async (signal) => {
    getById("upload-status").textContent = `Opening ${file.name}…`;
    try {
      file = await readFile(file);
      const query = { threshold: 0, view: "photo", overlay_size: OVERLAY_SIZE };
      const [result, model] = await Promise.all([fetchResult(file, query, signal), fetchModelInfo()]);
      signal.throwIfAborted();
      displayImage(file, model, result);
    } finally {
      if (!signal.aborted) getById("upload-status").textContent = "";
    }
  }, { retry: () => openImage(file), errorPrefix: `Could not open ${file.name}: ` });
}

async function fetchOverlay(options, signal) {
  const { file, result, overlayCache } = image;
  if (options.view === "boxes") return result;
  const query = buildViewQuery(options);
  const cacheKey = JSON.stringify(query);
  if (!overlayCache.has(cacheKey)) {
    const fullQuery = { ...query, threshold: 0, offsets: "detections" in query, legend: false, overlay_size: OVERLAY_SIZE };
    const overlayResult = await fetchResult(file, fullQuery, signal);
    if (overlayCache.size >= MAX_CACHED_OVERLAYS) overlayCache.clear();
    overlayCache.set(cacheKey, overlayResult);
  }
  return overlayCache.get(cacheKey);
}

/** Applies `changes` to the options and displays the result. If the request fails, the controls revert. */
function updateView(changes) {
  const options = resolveSelection({ ...requestedOptions, ...changes }, countDetections(), image.result, image.model);
  requestedOptions = options;
  renderPage();
  runTask("view", async (signal) => {
    try {
      const overlayResult = await fetchOverlay(options, signal);
      signal.throwIfAborted();
      if (overlayResult.digest === image.result.digest) displayView(options, overlayResult);
      // The service reloaded, and ranks from the previous model do not apply to the new one.
      else if (!isTaskRunning("upload")) openImage(image.file);
    } finally {
      if (!signal.aborted && displayedView.options !== options) {
        requestedOptions = displayedView.options;
        renderPage();
      }
    }
  }, { retry: () => updateView(options), errorPrefix: `Could not draw the ${options.view} view: ` });
}

function selectTarget(selection) {
  const views = listViewsFor(selection, image.model);
  if (views.length) updateView({ selection, view: views.includes(requestedOptions.view) ? requestedOptions.view : views[0] });
}

/** Switches to the boxes view, which requires no request, if the threshold now excludes the selected detection. */
function applyThreshold() {
  const detectionCount = countDetections();
  if ([requestedOptions, displayedView.options].some((options) => getSelectedRank(options) >= detectionCount)) {
    cancelTask("view");
    displayView({ ...requestedOptions, view: "boxes" }, image.result);
  } else {
    renderPage();
  }
}

function saveOverlay(file, query) {
  runTask("save", async (signal) => {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(await fetchPng(file, query, signal));
    link.download = buildOutputFilename(file, query);
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  }, { retry: () => saveOverlay(file, query), errorPrefix: "Could not save the image: " });
}

async function copyCurlCommand() {
  getSelection().selectAllChildren(getById("curl-command"));
  // The clipboard API exists only on HTTPS and localhost, so other origins fall back to `execCommand`.
  const isCopied = await navigator.clipboard?.writeText(getById("curl-command").textContent).then(() => true, () => false);
  getById("copy-status").textContent = isCopied || document.execCommand("copy") ? "Copied" : "Selected; copy it manually";
}

function loadModelName() {
  runTask("model", async () => showModelName(await fetchModelInfo()), { retry: loadModelName, errorPrefix: "Could not load the model info: " });
}

for (const id of ["open-button", "drop-zone"]) getById(id).addEventListener("click", () => getById("file-input").click());
getById("file-input").addEventListener("change", ({ target }) => {
  openImage(target.files[0]);
  target.value = "";
});
document.addEventListener("paste", (event) => openImage(event.clipboardData.files[0]));
for (const eventType of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(eventType, (event) => {
    event.preventDefault();
    document.body.classList.toggle("drag-over", eventType === "dragover");
    if (eventType === "drop") openImage(event.dataTransfer.files[0]);
  });
}
getById("threshold").addEventListener("input", applyThreshold);
document.querySelector("main").addEventListener("change", ({ target: { name, type, value, checked } }) => {
  if (name === "target") clickTarget = value;
  else if (name in DEFAULT_OPTIONS) updateView({ [name]: type === "checkbox" ? checked : value });
});
getById("save-button").addEventListener("click", () => saveOverlay(image.file, buildSaveQuery()));
getById("copy-button").addEventListener("click", copyCurlCommand);
addSelectionListeners(selectTarget, () => clickTarget === "pixel" && image.model.layers.length > 0);
loadModelName();
