// The caption, legend and notes of the displayed overlay. The service supplies the legend's rows and colors.

import { createElement, getById } from "./dom.js";
import { DETECTION_ONLY_VIEWS, buildViewQuery, listViewsFor } from "./views.js";

export const CAPTIONS = {
  boxes: "Each box is a detection, with its label and score where they fit.",
  sampling: "Where one unit's deformable convolutions read, over the bins that were pooled for this box.",
  points: "Where one unit's deformable convolutions read.",
  bins: "The bins that RoI (region of interest) pooling read for this box.",
  pyramid: "Spatial pyramid pooling divides the region into a grid at each level, and keeps each cell's maximum.",
  dilation: "How far apart the sampling points are at each unit, a cell of one layer's output.",
};
const ATTENTION_CAPTION = "The points that this detection's query attended to, in one decoder layer.";
const BOX_POINTS_CAPTION = "The points that determine this box, and where any deformable convolutions read for it.";
const WINDOWS_CAPTION = "The SPP block keeps the maximum of each of these windows, around every cell of the coarsest feature map.";
const DOT_SIZE_ENTRY = { id: "dot_size", mark: "sizes", label: "dot size", colors: ["#ffffff"] };

function describeEntry(id, query, model) {
  const isModulated = model.layers.some((layer) => layer.modulated);
  return {
    unit: query.pixel
      ? "One cell of the layer's output: the nearest to the pixel. Lines join it to the points that it reads."
      : "One cell of a feature map: the one that predicted the box, or else the nearest to its center. Lines join it to any points that it reads.",
    box_points: "RepPoints' refined point set, VFNet's star, or the positions from which TOOD reads the four sides.",
    attention: "Each head's weights sum to 1. A larger dot is on a coarser feature level.",
    window: "A max pooling window, centered on the cell that is nearest the unit.",
    regular_grid: "Where plain convolutions would have read, in the earliest traced layer.",
    weight: isModulated
      ? "The weight multiplies the value that the layer reads at a point."
      : "This model has no modulation, so each point's weight is 1, or 0 if it is traced from a point outside the feature map.",
    dot_size: "The largest dots are the unit's own points. Each earlier layer has smaller ones.",
    regular_bins: "A uniform grid over the region. Pooling averages the features in each bin.",
    shifted_bins: "The bins that were read, after learned offsets moved them along the lines.",
    pooled_bins: "The areas whose features were averaged, after any learned offsets.",
    dilation: "The mean distance between a unit's adjacent points, in cells of the layer's input. For a plain convolution it equals the dilation.",
  }[id];
}

function createLegendRow({ id, mark, label, colors, limits }, query, model) {
  const swatch = createElement("span", `swatch ${mark}`);
  swatch.style.setProperty("--colors", colors.join());
  const term = limits
    ? createElement("dt", "", label, createElement("span", "scale-row", limits[0], swatch, limits[1]))
    : createElement("dt", "", swatch, label);
  const row = createElement("div", "", term, createElement("dd", "help", describeEntry(id, query, model) ?? ""));
  row.dataset.id = id;
  return row;
}

/** The notes do not depend on the threshold, because on a phone a change in their height would move the slider. */
function* listNotes(view, model) {
  if (view === "boxes") {
    if (listViewsFor({ rank: 0 }, model).length) yield "Click a box to see where the model sampled features for it.";
    if (model.layers.length) yield "Click a pixel to trace its sampling points.";
    return;
  }
  if (view === "pyramid" && model.views.includes("bins")) yield "Each cell bounds a block of shifted bins, so cells overlap.";
  if (DETECTION_ONLY_VIEWS.includes(view) && !model.spp_kernels.length) {
    const scale = model.roi_scale === 1 ? "" : `${model.roi_scale} times the width and height of `;
    yield `${view === "pyramid" ? "Cells" : "Bins"} can lie outside the box. They cover ${scale}the proposal, an earlier estimate that the model refines into the box.`;
  }
  yield "Dashed boxes are detections that you can click.";
}

function describeOffsetRole(model) {
  return model.refines_only
    ? "These offsets do not detect objects: plain layers detect and classify them, and the offsets only adjust each box and score."
    : "This shows where features were read, not how much each pixel contributed.";
}

function selectCaption(view, legend) {
  const captions = { attention: ATTENTION_CAPTION, box_points: BOX_POINTS_CAPTION, window: WINDOWS_CAPTION };
  return captions[legend.find(({ id }) => id in captions)?.id] ?? CAPTIONS[view];
}

function buildViewTitle(query, result, detectionCount) {
  if (query.pixel) return `Pixel ${query.pixel.join(", ")}`;
  const detection = result.detections[query.detections];
  if (detection) return `${detection.label} ${detection.score.toFixed(2)}`;
  if (query.view === "dilation") return "Effective dilation";
  return detectionCount > 0 ? "Detections" : "No detections";
}

/** `overlayResult` is the result that contains the displayed overlay. */
export function renderExplanation({ model, options, overlayResult, detectionCount }) {
  const query = buildViewQuery(options);
  const { view } = query;
  const legend = overlayResult.overlay_legend ?? [];
  const entries = legend.some(({ id }) => id === "weight") ? [...legend, DOT_SIZE_ENTRY] : legend;
  getById("view-title").textContent = buildViewTitle(query, overlayResult, detectionCount);
  getById("caption").textContent = view === "boxes" ? CAPTIONS.boxes : `${selectCaption(view, legend)} ${describeOffsetRole(model)}`;
  getById("legend").hidden = !entries.length;
  getById("legend").replaceChildren(...entries.map((entry) => createLegendRow(entry, query, model)));
  getById("notes").replaceChildren(...[...listNotes(view, model)].map((note) => createElement("p", "", note)));
}
