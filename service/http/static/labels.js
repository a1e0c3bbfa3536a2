// Positions box labels so that none overlaps another. service/visualization/layout.py applies the same rule to overlays.
// Rectangles are [x1, y1, x2, y2] in CSS pixels of the viewport.

/**
 * Returns a label's candidate start coordinates on `axis`, each with its distance from the nearest of `preferredStarts`.
 * They are `preferredStarts`, then those at which the label touches `box` and abuts one of `occupiedRectangles`,
 * all clamped to the viewport.
 */
function listCandidates(axis, preferredStarts, box, labelSize, viewportSize, occupiedRectangles) {
  const clampToViewport = (start) => Math.max(0, Math.min(Math.round(start), viewportSize[axis] - labelSize[axis]));
  const anchors = preferredStarts.map(clampToViewport);
  const abuttingStarts = occupiedRectangles.flatMap((rectangle) => [rectangle[axis] - labelSize[axis], rectangle[axis + 2]])
    .filter((start) => box[axis] - labelSize[axis] <= start && start <= box[axis + 2]).map(clampToViewport);
  return [...new Set([...anchors, ...abuttingStarts])].map((start) => [start, Math.min(...anchors.map((anchor) => Math.abs(start - anchor)))]);
}

/** Returns the rectangle of `labelSize` that touches `box` nearest a corner and overlaps none of `occupiedRectangles`, or undefined. */
export function findLabelRectangle(box, labelSize, viewportSize, occupiedRectangles) {
  const [[x1, y1, x2, y2], [width, height]] = [box, labelSize];
  const [leftCandidates, topCandidates] = [[x1, x2 - width], [y1 - height, y1, y2, y2 - height]]
    .map((preferredStarts, axis) => listCandidates(axis, preferredStarts, box, labelSize, viewportSize, occupiedRectangles));
  let bestRectangle;
  let bestDistance = Infinity;
  for (const [top, yDistance] of topCandidates) {
    const rowRectangles = occupiedRectangles.filter((rectangle) => rectangle[1] < top + height && top < rectangle[3]);
    for (const [left, xDistance] of leftCandidates) {
      if (xDistance + yDistance < bestDistance && !rowRectangles.some((rectangle) => rectangle[0] < left + width && left < rectangle[2])) {
        bestRectangle = [left, top, left + width, top + height];
        bestDistance = xDistance + yDistance;
      }
    }
  }
  return bestRectangle;
}
