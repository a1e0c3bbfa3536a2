"""Finds a config's test datasets, and reads their class names."""

import logging
from typing import Any

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.mmdetection.expressions import Config, UnresolvedExpression
from deformserve.models.importers.mmdetection.sections import parse_section, read_type_name

logger = logging.getLogger(__name__)

# The default classes of `CocoDataset`.
_COCO_CLASSES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)


def get_nested(value: Any, *keys: str) -> Any:
    """Return `value[keys[0]][keys[1]]...`, or None if a key is missing. An unresolved expression raises its error."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, UnresolvedExpression):
            raise value.build_error()
    return value


def is_version_3(config: Config) -> bool:
    """Return whether `config` has the structure of MMDetection 3.x, rather than that of 2.x."""
    return "test_dataloader" in config or get_nested(config, "model", "data_preprocessor") is not None


def _unwrap_datasets(dataset: Any, key_path: str) -> dict[str, Config]:
    if isinstance(dataset, list | tuple) and dataset:
        children = {f"{key_path}[{index}]": child for index, child in enumerate(dataset)}
    else:
        children = {
            f"{key_path}.{key}": child for key in ("dataset", "datasets") if (child := get_nested(dataset, key))
        }
    if children:
        return {path: leaf for key, child in children.items() for path, leaf in _unwrap_datasets(child, key).items()}
    if not isinstance(get_nested(dataset, "pipeline"), list):
        raise CheckpointError(f"the config has no {key_path}.pipeline, which defines how images are resized")
    return {key_path: dataset}


def find_test_datasets(config: Config) -> dict[str, Config]:
    """Return the test datasets by key path, unwrapped from any wrappers such as `ConcatDataset`."""
    keys = ["test_dataloader", "dataset"] if is_version_3(config) else ["data", "test"]
    return _unwrap_datasets(get_nested(config, *keys), ".".join(keys))


def read_labels(config: Config, meta: Config, class_count: int, *, prefer_config: bool) -> tuple[str, ...]:
    """Return `class_count` label names. A class that has no name is labeled with its index.

    Args:
        meta: the checkpoint's metadata.
        prefer_config: whether the names in `config` take precedence over those in `meta`.
    """
    dataset, *_ = find_test_datasets(config).values()
    meta_names = [
        get_nested(meta, "dataset_meta", "classes"),
        get_nested(meta, "dataset_meta", "CLASSES"),
        meta.get("CLASSES"),
    ]
    config_names = [get_nested(dataset, "metainfo", "classes"), get_nested(dataset, "classes")]
    candidates = config_names + meta_names if prefer_config else meta_names + config_names
    for names in candidates:
        # A single string is the path of a file that lists the names, on the training machine.
        if isinstance(names, list | tuple) and names:
            if len(names) > class_count:
                raise CheckpointError(
                    f"{len(names)} classes are named, but num_classes is {class_count}:"
                    f" pass --config with the model's {class_count} names as the test dataset's `classes`"
                )
            # Fine-tuning often leaves num_classes at its inherited value. The named classes keep their indices.
            if len(names) < class_count:
                logger.warning(
                    "%d classes are named, but num_classes is %d, so the other labels are their indices",
                    len(names),
                    class_count,
                )
            labels = parse_section(names, tuple[str | int, ...], "the class names")
            return tuple(map(str, [*labels, *range(len(names), class_count)]))
    coco_labels = tuple(_COCO_CLASSES.split(","))
    if read_type_name(dataset) == "CocoDataset" and class_count == len(coco_labels) and not any(candidates):
        return coco_labels
    logger.warning("Neither the checkpoint nor the config names the classes, so the labels are their indices")
    return tuple(map(str, range(class_count)))
