// Renders the controls from the page's state. A control that has no effect in that state is disabled.

import { createElement, getById } from "./dom.js";
import { getRankColor, highlightDetection } from "./viewport.js";
import { LAYER_VIEWS, SELECTION_VIEWS, TRACE_VIEWS, getSelectedRank, listViewsFor, requiresDetection } from "./views.js";

function renderRadioGroup(name, checkedValue, isEnabled) {
  for (const input of document.getElementsByName(name)) {
    input.checked = input.value === String(checkedValue);
    input.disabled = !isEnabled(input.value);
  }
}

export function showModelName({ name, workers }) {
  const { device, runtime, precision } = workers[0] ?? {};
  getById("model-name").textContent = [name, device, runtime, precision].filter(Boolean).join(" · ");
}

/** Resets the threshold, and hides the controls that do not apply to `model`. */
export function configureControls(model) {
  const { layers, views } = model;
  const groupCount = layers.length ? Math.max(...layers.map((layer) => layer.groups)) : 1;
  getById("threshold").value = model.threshold;
  for (const input of document.getElementsByName("view")) input.parentElement.hidden = !views.includes(input.value);
  getById("zoom-field").hidden = !SELECTION_VIEWS.some((view) => views.includes(view));
  const layerNames = [...layers.map(({ name }) => name), ...model.attention_layers];
  getById("trace-controls").hidden = !layerNames.length;
  getById("layer").replaceChildren(new Option("automatic", ""), ...layerNames.map((name) => new Option(name, name)));
  getById("group").replaceChildren(...Array.from({ length: groupCount }, (_, group) => new Option(group)));
  getById("group-field").hidden = groupCount === 1;
}

/** Renders an image's name, size and detections. A click on a detection calls `onSelect({rank})`. */
export function renderDetectionList({ file, result, model }, onSelect) {
  getById("filename").textContent = file.name;
  getById("image-size").textContent = `${result.width} × ${result.height}`;
  getById("detections").replaceChildren(...result.detections.map(({ label, score }, rank) => {
    const button = createElement("button", "", createElement("bdi", "", label), " ", createElement("span", "score", score.toFixed(2)));
    button.style.setProperty("--color", getRankColor(rank));
    button.disabled = !listViewsFor({ rank }, model).length;
    button.addEventListener("click", () => onSelect({ rank }));
    for (const eventType of ["pointerenter", "focus"]) button.addEventListener(eventType, () => highlightDetection(rank));
    for (const eventType of ["pointerleave", "blur"]) button.addEventListener(eventType, () => highlightDetection());
    return createElement("li", "", button);
  }));
}

/** `tracedLayers` are those of the displayed overlay, and `clickTarget` is "box" or "pixel". */
export function renderControls({ model, options, detectionCount, tracedLayers, clickTarget }) {
  const { view } = options;
  const selectedRank = getSelectedRank(options);
  getById("threshold-value").textContent = Number(getById("threshold").value).toFixed(2);
  getById("detection-count").textContent = detectionCount === 1 ? "1 detection" : `${detectionCount} detections`;
  getById("no-detections-help").hidden = detectionCount > 0;
  [...getById("detections").children].forEach((item, rank) => {
    item.hidden = rank >= detectionCount;
    item.firstChild.ariaPressed = rank === selectedRank;
  });

  // With an FPN, the automatic start layer depends on the detection's level, which only the response has.
  const startLayerName = options.layer || tracedLayers[0]?.name;
  const maxDepth = model.layers.findIndex(({ name }) => name === startLayerName) + 1 || model.layers.length;
  renderRadioGroup("view", view, (value) => detectionCount > 0 || !requiresDetection(value, model));
  renderRadioGroup("target", detectionCount > 0 ? clickTarget : "pixel", () => detectionCount > 0 && model.layers.length > 0);
  renderRadioGroup("depth", Math.min(options.depth, maxDepth), (depth) => TRACE_VIEWS.includes(view) && depth <= maxDepth);
  Object.assign(getById("layer"), { value: options.layer, disabled: !LAYER_VIEWS.includes(view) || getById("layer").length < 3 });
  Object.assign(getById("group"), { value: options.group, disabled: !LAYER_VIEWS.includes(view) });
  Object.assign(getById("zoom"), { checked: options.zoom, disabled: !SELECTION_VIEWS.includes(view) });

  getById("layer-table").hidden = !tracedLayers.length;
  getById("layer-table").tBodies[0].replaceChildren(...tracedLayers.map(({ name, points, effective_dilation: dilation }) =>
    createElement("tr", "", ...[name, points.length, dilation.toFixed(2)].map((value) => createElement("td", "", value)))));
}
