"""A synthetic dataset of warped and scaled shapes, with labels in COCO's format."""

import json

import numpy as np
from PIL import Image, ImageDraw

CATEGORY_NAMES = ("ring", "cross", "triangle")


def _build_outline(name):
    """Return points [P, 2] within about 1 of the origin, dense enough to warp smoothly."""
    if name == "ring":
        angles = np.linspace(0, 2 * np.pi, 24)
        circle = np.stack([np.cos(angles), np.sin(angles)], 1)
        vertices = np.concatenate([circle, 0.55 * circle[::-1]])
    elif name == "cross":
        arm = np.array([0.3 + 0.3j, 0.3 + 1j, -0.3 + 1j])
        points = np.concatenate([arm * 1j**quadrant for quadrant in range(4)])
        vertices = np.stack([points.real, points.imag], 1)
    else:
        vertices = np.array([(0, -1), (0.95, 0.7), (-0.95, 0.7)])
    return np.linspace(vertices, np.roll(vertices, -1, 0), 8, endpoint=False, axis=1).reshape(-1, 2)


def _generate_warped_outline(name, rng):
    x, y = _build_outline(name).T
    x, y = x + rng.uniform(-0.45, 0.45) * y**2, y + rng.uniform(-0.3, 0.3) * np.sin(2.5 * x)
    points = (x * rng.uniform(0.75, 1.25) + 1j * y) * np.exp(1j * rng.uniform(0, 2 * np.pi))
    return np.stack([points.real, points.imag], 1)


def _generate_image(rng, width, height):
    """Return an image of up to four shapes, and the label and [x, y, width, height] of each."""
    image = Image.fromarray(rng.integers(0, 130, (4, 5, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    draw, objects = ImageDraw.Draw(image), []
    for _ in range(4):
        label, radius = rng.integers(len(CATEGORY_NAMES)), height * np.exp(rng.uniform(np.log(0.11), np.log(0.33)))
        points = _generate_warped_outline(CATEGORY_NAMES[label], rng) * radius
        points -= points.min(0)
        size = points.max(0)
        top_left = rng.uniform(size=2) * ((width, height) - size)
        is_separate = all(
            ((top_left > box[:2] + box[2:] * 0.8) | (top_left + size * 0.8 < box[:2])).any() for _, box in objects
        )
        if is_separate and (top_left >= 0).all():
            draw.polygon((points + top_left).ravel().tolist(), tuple(rng.integers(110, 256, 3).tolist()))
            objects.append((int(label), np.concatenate([top_left, size])))
    return image, objects


def write_shapes(directory, image_count, seed, size=(160, 120)):
    """Write the images and `labels.json` to `directory`, and return the path of `labels.json`."""
    directory.mkdir(parents=True, exist_ok=True)
    rng, images, annotations = np.random.default_rng(seed), [], []
    for image_id in range(image_count):
        image, objects = _generate_image(rng, *size)
        image.save(directory / f"{image_id}.png")
        images.append({"id": image_id, "file_name": f"{image_id}.png", "width": size[0], "height": size[1]})
        for label, box in objects:
            annotations.append(
                {"id": len(annotations), "image_id": image_id, "category_id": label + 1, "bbox": box.round(2).tolist()}
            )
    categories = [{"id": category_id, "name": name} for category_id, name in enumerate(CATEGORY_NAMES, 1)]
    (path := directory / "labels.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path
