// The options that apply to each view, and the query that draws it.
// Options are {view, selection, depth, layer, group, zoom}. A selection is {rank} or {pixel}.

/** The overlay's longer side in pixels. It suffices for any screen, and bounds the rendering time for large images. */
export const OVERLAY_SIZE = 1600;
export const DEFAULT_OPTIONS = { view: "boxes", depth: "2", layer: "", group: "0", zoom: false };

export const SELECTION_VIEWS = ["sampling", "points", "bins", "pyramid"];
export const DETECTION_ONLY_VIEWS = ["sampling", "bins", "pyramid"];
export const TRACE_VIEWS = ["sampling", "points"];
export const LAYER_VIEWS = [...TRACE_VIEWS, "dilation"];

/** Returns the views of `model` that can draw `selection`, in order of preference. */
export function listViewsFor(selection, model) {
  if (selection.pixel) return model.layers.length ? ["points"] : [];
  return SELECTION_VIEWS.filter((view) => model.views.includes(view));
}

/** Returns whether `view` of `model` draws only detections, and so no pixel. */
export function requiresDetection(view, model) {
  return DETECTION_ONLY_VIEWS.includes(view) || (view === "points" && !model.layers.length);
}

/** Returns `options` with a selection that its view can draw from the first `detectionCount` detections of `result`. */
export function resolveSelection(options, detectionCount, result, model) {
  const { view, selection } = options;
  if (!SELECTION_VIEWS.includes(view)) return options;
  if (selection?.pixel ? view === "points" : selection?.rank < detectionCount) return options;
  if (detectionCount > 0) return { ...options, selection: { rank: 0 } };
  if (!requiresDetection(view, model)) return { ...options, selection: { pixel: [result.width >> 1, result.height >> 1] } };
  return { ...options, view: "boxes" };
}

/** Returns the query for `options`, without the threshold. */
export function buildViewQuery({ view, selection, depth, layer, group, zoom }) {
  const query = { view };
  if (SELECTION_VIEWS.includes(view)) {
    Object.assign(query, selection.pixel ? { pixel: selection.pixel } : { detections: selection.rank });
    if (zoom) query.zoom = true;
  }
  if (TRACE_VIEWS.includes(view)) query.depth = depth;
  if (LAYER_VIEWS.includes(view)) {
    if (layer) query.layer = layer;
    if (group !== "0") query.group = group;
  }
  return query;
}

/** Returns the rank of the detection that `options` draws, or undefined. */
export function getSelectedRank(options) {
  return buildViewQuery(options).detections;
}
