// The viewport: the displayed image, its boxes and labels, and selection by pointer and keyboard.
// A normalized position is [x, y], as fractions of the viewport's width and height.

import { createElement, getById } from "./dom.js";
import { findLabelRectangle } from "./labels.js";

const viewport = getById("viewport");
const imageElement = getById("image");
const boxContainer = getById("boxes");
const labelContainer = getById("labels");
const cursor = getById("cursor");

const DIRECTION_BY_KEY = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const formatPercent = (fraction) => `${100 * fraction}%`;
const clampFraction = (fraction) => Math.min(1, Math.max(0, fraction));

let imageResult = { width: 1, height: 1, detections: [] };
let visibleBoxCount = 0;
/** [x1, y1, x2, y2] in image pixels. */
let visibleRegion = [0, 0, 1, 1];
let cursorPosition = [0.5, 0.5];

/** Returns the CSS color of the detection at `rank`, which matches the service's overlays. */
export function getRankColor(rank) {
  return `hwb(${360 * ((0.5 + 0.618 * rank) % 1)} 42% 0%)`;
}

/**
 * Creates a box and a label for each detection of `result`.
 * `canTracePixels` is false for a model with no deformable layer, where the keyboard cursor has no effect.
 */
export function setImageResult(result, canTracePixels) {
  imageResult = result;
  viewport.closest("main").style.setProperty("--aspect-ratio", result.width / result.height);
  viewport.classList.toggle("traceable", canTracePixels);
  viewport.tabIndex = canTracePixels ? 0 : -1;
  moveCursor([0.5, 0.5]);
  boxContainer.replaceChildren();
  labelContainer.replaceChildren();
  result.detections.forEach(({ label, score, box: [x1, y1, x2, y2] }, rank) => {
    const box = boxContainer.appendChild(createElement("div", "box"));
    const boxLabel = labelContainer.appendChild(createElement("span", "box-label", `${label} ${score.toFixed(2)}`));
    for (const element of [box, boxLabel]) {
      element.dataset.rank = rank;
      element.style.setProperty("--color", getRankColor(rank));
    }
    Object.assign(box.style, {
      left: formatPercent(x1 / result.width), top: formatPercent(y1 / result.height), zIndex: result.detections.length - rank,
      width: formatPercent((x2 - x1) / result.width), height: formatPercent((y2 - y1) / result.height),
    });
  });
}

/** Displays a result's overlay, and aligns the boxes with the image region that it covers. */
export function showOverlay({ overlay, overlay_box: overlayBox }, altText, isDetailView) {
  visibleRegion = overlayBox ?? [0, 0, imageResult.width, imageResult.height];
  const [left, top, right, bottom] = visibleRegion;
  Object.assign(boxContainer.style, {
    left: formatPercent(-left / (right - left)), top: formatPercent(-top / (bottom - top)),
    width: formatPercent(imageResult.width / (right - left)), height: formatPercent(imageResult.height / (bottom - top)),
  });
  if (imageElement.src !== overlay) imageElement.src = overlay;
  imageElement.alt = altText;
  viewport.classList.toggle("detail-view", isDetailView);
}

/** Positions the visible boxes' labels in rank order. One with no free position shows only while its box is hovered. */
function layOutLabels() {
  const { width, height } = viewport.getBoundingClientRect();
  const viewportSize = [width, height].map(Math.floor);
  const visibleLabels = [...labelContainer.children].slice(0, visibleBoxCount);
  // All sizes are read before any position is written, so that the browser computes the layout once.
  const labelSizes = visibleLabels.map((label) => label.getBoundingClientRect()).map((bounds) => [bounds.width, bounds.height].map(Math.ceil));
  const occupiedRectangles = [];
  visibleLabels.forEach((label, rank) => {
    const box = imageResult.detections[rank].box.map((coordinate, index) => {
      const axis = index % 2;
      return ((coordinate - visibleRegion[axis]) / (visibleRegion[axis + 2] - visibleRegion[axis])) * viewportSize[axis];
    });
    const rectangle = findLabelRectangle(box, labelSizes[rank], viewportSize, occupiedRectangles);
    const [left, top] = rectangle ?? findLabelRectangle(box, labelSizes[rank], viewportSize, []);
    if (rectangle) occupiedRectangles.push(rectangle);
    label.classList.toggle("omitted", !rectangle);
    label.style.translate = `${left}px ${top}px`;
  });
}

new ResizeObserver(layOutLabels).observe(viewport);

/** Shows the `boxCount` boxes with the highest scores, and hides the others. */
export function showBoxes(boxCount, selectedRank) {
  visibleBoxCount = boxCount;
  for (const element of [...boxContainer.children, ...labelContainer.children]) {
    element.hidden = element.dataset.rank >= boxCount;
    element.classList.toggle("selected", Number(element.dataset.rank) === selectedRank);
  }
  layOutLabels();
}

/** Highlights the box and label at `rank`, or none if `rank` is undefined. */
export function highlightDetection(rank) {
  for (const element of [...boxContainer.children, ...labelContainer.children]) {
    element.classList.toggle("hovered", Number(element.dataset.rank) === rank);
  }
}

function moveCursor(normalizedPosition) {
  cursorPosition = normalizedPosition.map(clampFraction);
  Object.assign(cursor.style, { left: formatPercent(cursorPosition[0]), top: formatPercent(cursorPosition[1]) });
}

/** Returns the image pixel [x, y] that is nearest to `normalizedPosition`. */
function findImagePixel(normalizedPosition) {
  return [imageResult.width, imageResult.height].map((size, axis) => {
    const coordinate = visibleRegion[axis] + normalizedPosition[axis] * (visibleRegion[axis + 2] - visibleRegion[axis]);
    return Math.round(clampFraction(coordinate / size) * size);
  });
}

function getNormalizedPosition(event) {
  const bounds = viewport.getBoundingClientRect();
  return [(event.clientX - bounds.left) / bounds.width, (event.clientY - bounds.top) / bounds.height];
}

/** Returns the rank of the label under the pointer, or else of the smallest box that contains it, or undefined. */
function findRankAtPointer(event) {
  if (event.target.matches(".box-label")) return Number(event.target.dataset.rank);
  const [x, y] = findImagePixel(getNormalizedPosition(event));
  const containingBoxes = imageResult.detections.slice(0, visibleBoxCount)
    .map(({ box: [x1, y1, x2, y2] }, rank) => ({ rank, area: (x2 - x1) * (y2 - y1), containsPointer: x1 <= x && x <= x2 && y1 <= y && y <= y2 }))
    .filter(({ containsPointer }) => containsPointer);
  return containingBoxes.sort((first, second) => first.area - second.area)[0]?.rank;
}

/** Calls `onSelect` with {rank} or {pixel} for each selection. While `isPixelMode()` is true, clicks ignore the boxes. */
export function addSelectionListeners(onSelect, isPixelMode) {
  const findTargetRank = (event) => (isPixelMode() || event.shiftKey ? undefined : findRankAtPointer(event));
  viewport.addEventListener("pointermove", (event) => highlightDetection(event.pointerType === "touch" ? undefined : findTargetRank(event)));
  viewport.addEventListener("pointerleave", () => highlightDetection());
  viewport.addEventListener("click", (event) => {
    const rank = findTargetRank(event);
    moveCursor(getNormalizedPosition(event));
    onSelect(rank === undefined ? { pixel: findImagePixel(cursorPosition) } : { rank });
  });
  viewport.addEventListener("keydown", (event) => {
    if (event.key in DIRECTION_BY_KEY) {
      const step = event.shiftKey ? 0.1 : 0.01;
      moveCursor(cursorPosition.map((fraction, axis) => fraction + step * DIRECTION_BY_KEY[event.key][axis]));
    } else if (event.key === "Enter" || event.key === " ") {
      onSelect({ pixel: findImagePixel(cursorPosition) });
    } else {
      return;
    }
    event.preventDefault();
  });
}
