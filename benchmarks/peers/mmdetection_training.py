"""Trains a model briefly with MMDetection's own runner and EMA hook. It runs in MMDetection's environment."""

import json
from pathlib import Path

import mmdet
import torch
from PIL import Image

IS_VERSION_3 = mmdet.__version__.startswith("3.")
_LEARNING_RATE = 1e-3
_IMAGE_SIZE = 256, 256


def _write_annotations(path, image_paths, class_names):
    images, annotations = [], []
    for index, image_path in enumerate(image_paths):
        with Image.open(image_path) as image:
            width, height = image.size
        images.append({"id": index, "file_name": str(Path(image_path).resolve()), "width": width, "height": height})
        box = [width / 4, height / 4, width / 2, height / 2]
        annotations.append({"id": index, "image_id": index, "category_id": 0, "bbox": box, "area": box[2] * box[3]})
    categories = [{"id": index, "name": name} for index, name in enumerate(class_names)]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def _train_version_3(config_path, checkpoint, annotation_path, image_paths):
    from mmengine import Config
    from mmengine.runner import Runner

    config = Config.fromfile(config_path)
    metainfo = config.test_dataloader.dataset.metainfo
    _write_annotations(annotation_path, image_paths, metainfo.classes)
    steps = [{"type": "LoadImageFromFile"}, {"type": "LoadAnnotations"}, {"type": "Resize", "scale": _IMAGE_SIZE}]
    dataset = {
        "type": "CocoDataset",
        "ann_file": str(annotation_path),
        "data_prefix": {"img": ""},
        "metainfo": metainfo,
    }
    config.train_dataloader = {
        "dataset": dataset | {"pipeline": [*steps, {"type": "PackDetInputs"}]},
        "sampler": {"type": "DefaultSampler"},
    }
    config.optim_wrapper = {"optimizer": {"type": "SGD", "lr": _LEARNING_RATE}, "clip_grad": {"max_norm": 10}}
    config.train_cfg = {"type": "EpochBasedTrainLoop", "max_epochs": 1}
    config.test_cfg, config.test_evaluator = {"type": "TestLoop"}, {"type": "CocoMetric"}
    config.custom_hooks = [{"type": "EMAHook", "ema_type": "ExpMomentumEMA", "momentum": 0.5, "update_buffers": True}]
    config.model.backbone.init_cfg = None
    config.load_from, config.work_dir, config.log_level = checkpoint, str(annotation_path.parent), "ERROR"
    Runner.from_cfg(config).train()


def _train_version_2(config_path, checkpoint, annotation_path, image_paths):
    from mmcv import Config
    from mmdet.apis import train_detector
    from mmdet.datasets import build_dataset
    from mmdet.models import build_detector

    config = Config.fromfile(config_path)
    _write_annotations(annotation_path, image_paths, class_names := config.data.test.classes)
    pipeline = [
        {"type": "LoadImageFromFile"},
        {"type": "LoadAnnotations"},
        {"type": "Resize", "img_scale": _IMAGE_SIZE, "keep_ratio": False},
        {"type": "RandomFlip", "flip_ratio": 0.0},
        {"type": "Normalize", "mean": [120] * 3, "std": [60] * 3},
        {"type": "DefaultFormatBundle"},
        {"type": "Collect", "keys": ["img", "gt_bboxes", "gt_labels"]},
    ]
    dataset = {"type": "CocoDataset", "ann_file": str(annotation_path), "classes": class_names, "pipeline": pipeline}
    config.merge_from_dict(
        {
            "data": {"samples_per_gpu": 1, "workers_per_gpu": 0, "val": {}},
            "optimizer": {"type": "SGD", "lr": _LEARNING_RATE},
            "optimizer_config": {"grad_clip": {"max_norm": 10}},
            "lr_config": {"policy": "fixed"},
            "runner": {"type": "EpochBasedRunner", "max_epochs": 1},
            "log_config": None,
            "log_level": "ERROR",
            "workflow": [("train", 1)],
            "custom_hooks": [{"type": "ExpMomentumEMAHook", "momentum": 0.5, "priority": 49}],
        }
    )
    config.update(device="cpu", gpu_ids=[0], seed=0, resume_from=None, load_from=None)
    config.work_dir = str(annotation_path.parent)
    config.checkpoint_config = {"meta": {"config": config.pretty_text, "CLASSES": class_names}}
    model = build_detector(config.model)
    model.load_state_dict(torch.load(checkpoint)["state_dict"])
    train_detector(model, [build_dataset(dataset)], config, meta={})


def train_briefly(config_path, checkpoint, image_paths):
    """Train from `checkpoint` on `image_paths`, and return the path of the checkpoint that the runner saved."""
    directory = Path(checkpoint).parent
    train = _train_version_3 if IS_VERSION_3 else _train_version_2
    train(config_path, checkpoint, directory / "annotations.json", image_paths)
    return directory / "epoch_1.pth"
