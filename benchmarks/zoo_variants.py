"""Small models with random options, compared with MMDetection: `python -m benchmarks.zoo_variants PYTHON [FAMILY...]`.

It checks only the importer, so each model runs eagerly. PYTHON is as for `benchmarks.zoo`, or has mmdet 2.28.2.
"""

import logging
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.report import print_table
from benchmarks.zoo import IMAGE_PATHS, find_config_directory, run_mmdetection
from benchmarks.zoo_sampling import BASE_CONFIGS, sample_config
from deformserve.models.data.images import read_image
from deformserve.models.importers.load import load_detector
from tests.support.mmdetection import count_matches, format_config, run_detector


def compare_model(checkpoint, config_path, expected_results):
    """Return the number of detections that match, and the number of all detections."""
    detector, counts = load_detector(checkpoint, config_path), []
    for image_path, expected in zip(IMAGE_PATHS, expected_results, strict=True):
        pixels, original_size = read_image(image_path, detector.spec.input)
        boxes, scores, labels = (tensor.numpy() for tensor in run_detector(detector, pixels))
        boxes = detector.spec.input.compute_resize(*original_size).map_to_original(boxes)
        counts.append(count_matches(expected, boxes, scores, labels, detector.spec))
    return np.sum(counts, 0)


def main(python: Path, families: Annotated[list[str] | None, typer.Argument()] = None, count: int = 12):
    """Compare `count` models of each family. Of a family with no RoI head, the first is saved by a training run."""
    logging.disable(logging.WARNING)
    config_directory, jobs, trained_configs = find_config_directory(python), {}, []
    with tempfile.TemporaryDirectory() as directory:
        for family in families or BASE_CONFIGS:
            for seed in range(count):
                if config := sample_config(config_directory, family, seed):
                    (config_path := Path(directory, f"{family}_{seed}.py")).write_text(format_config(config))
                    jobs[config_path] = config_path.with_suffix("")
                    # RepPoints trains only on a GPU in 2.x, whose configs have `data`.
                    is_trainable = "roi_head" not in config["model"] and not (
                        family == "reppoints" and "data" in config
                    )
                    trained_configs += [config_path] if seed == 0 and is_trainable else []
        totals, all_results = {}, run_mmdetection(python, jobs, trained_configs)
        for (config_path, output_directory), results in zip(jobs.items(), all_results, strict=True):
            # Building a model removes `fallback_on_stride` from its config, and only a runner embeds the original.
            override = None if config_path in trained_configs else config_path
            match_count, detection_count = counts = compare_model(output_directory / "model.pth", override, results)
            family = output_directory.name.partition("_")[0]
            totals[family] = totals.get(family, 0) + counts
            if match_count < detection_count:
                print(f"{output_directory.name}: {match_count} of {detection_count} match")
    rows = [[family, *counts.tolist()] for family, counts in (totals | {"all": sum(totals.values())}).items()]
    print_table(
        f"{len(jobs)} models, of which {len(trained_configs)} trained", ["family", "matches", "detections"], rows
    )


if __name__ == "__main__":
    typer.run(main)
