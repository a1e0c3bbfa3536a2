"""The conversion of MMDetection's configs and weights, against an oracle built on torchvision's operators."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from deformserve.models.errors import CheckpointError
from deformserve.models.importers.load import load_detector
from tests.support.images import make_image
from tests.support.mmdetection import (
    FasterRcnn,
    assert_detections_match,
    build_config,
    copy_config_with,
    format_config,
    run_detector,
    save_checkpoint,
)

PIXELS = np.asarray(make_image(size=(150, 96)))
CONFIG = build_config()


def save_state_dict(state_dict, path, config):
    torch.save({"meta": {"cfg": format_config(config)}, "state_dict": state_dict}, path)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"depth": 18, "width": 6, "class_count": 1},
        {"depth": 101, "width": 2, "channels": 5, "class_count": 11},
        {"depth": 18, "dilations": (1, 2, 1, 2)},
        {"dilations": (2, 1, 1, 2), "dcn": {"type": "DCN", "fallback_on_stride": True}},
        {"roi_layer_type": "DeformRoIPoolPack"},
        {"roi_layer_type": "ModulatedDeformRoIPoolPack"},
    ],
    ids=str,
)
def test_imported_detector_matches_oracle_for_other_depths_widths_and_roi_layers(tmp_path, options):
    model = FasterRcnn(config := build_config(**options))
    detector = load_detector(save_checkpoint(model, tmp_path / "model.pth", config))
    assert_detections_match(run_detector(detector, PIXELS), model(torch.tensor(PIXELS)))


def test_import_accepts_mask_weights_old_keys_and_a_module_prefix(tmp_path, oracle, caplog):
    config = copy_config_with(CONFIG, "model.type", "MaskRCNN")
    # MMDetection copies the test settings into the head's config when it builds a model.
    config["model"]["roi_head"] |= {"mask_head": {"type": "FCNMaskHead"}, "test_cfg": {"score_thr": 0.9}}
    state_dict = {
        f"module.{key.replace('conv2.conv_offset', 'conv2_offset')}": tensor
        for key, tensor in oracle.state_dict().items()
    }
    state_dict["roi_head.mask_head.convs.0.conv.weight"] = torch.zeros(3)
    (config_path := tmp_path / "config.py").write_text(format_config(config))
    torch.save(state_dict, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    save_file(state_dict, tmp_path / "new.safetensors")
    for name in ("old.pth", "new.safetensors"):
        detector = load_detector(tmp_path / name, config_path)
        assert_detections_match(run_detector(detector, PIXELS), oracle(torch.tensor(PIXELS)))
        with pytest.raises(CheckpointError, match="pass --config"):
            load_detector(tmp_path / name)
    assert caplog.text.count("mask head is dropped") == 2


def test_import_skips_ema_copies_and_uses_the_regular_weights(tmp_path, oracle, oracle_path, caplog):
    state_dict = oracle.state_dict()
    state_dict |= {f"ema_{key.replace('.', '_')}": torch.zeros_like(tensor) for key, tensor in state_dict.items()}
    detector = load_detector(save_state_dict(state_dict, tmp_path / "ema.pth", CONFIG))
    torch.testing.assert_close(detector.state_dict(), load_detector(oracle_path).state_dict(), rtol=0, atol=0)
    assert "mask head" not in caplog.text
    state_dict["ema_unknown"] = torch.zeros(1)
    with pytest.raises(CheckpointError, match="unexpected state_dict key 'ema_unknown'"):
        load_detector(save_state_dict(state_dict, tmp_path / "ema.pth", CONFIG))


def test_import_requires_offset_weights_after_the_first_block_with_fallback_on_stride(tmp_path, oracle):
    config = copy_config_with(CONFIG, "model.backbone.dcn.fallback_on_stride", True)
    state_dict = {key: tensor for key, tensor in oracle.state_dict().items() if ".conv_offset." not in key}
    with pytest.raises(CheckpointError, match=r"backbone\.layer2\.1\.conv2\.conv_offset\.weight is missing"):
        load_detector(save_state_dict(state_dict, tmp_path / "model.pth", config))


@pytest.mark.parametrize(
    ("key_path", "value", "expected_message"),
    [
        ("model.type", "GroundingDINO", "model.type='GroundingDINO' is not supported: the supported types are Faster"),
        ("model.backbone.type", "Res2Net", "'Res2Net' is not supported: the supported types are ResNet, ResNeXt"),
        ("model.backbone.depth", 26, "depth=26 is not supported: expected 18 or 34 or 50 or 101 or 152"),
        ("model.backbone.plugins", [{"cfg": {"type": "GeneralizedAttention"}}], "supported types are ContextBlock"),
        ("model.backbone.deep_stem", True, "model.backbone.deep_stem=True"),
        ("model.backbone.norm_cfg", {"type": "IN"}, "model.backbone.norm_cfg.type='IN'"),
        ("model.backbone.unknown", 1, "model.backbone: unsupported option `unknown`"),
        ("model.backbone.dcn.deform_groups", 2, "conv_offset.weight has shape"),
        ("model.backbone.stage_with_dcn", [True] * 4, "layer1.0.conv2.conv_offset.weight is missing"),
        (
            "model.backbone.dcn.fallback_on_stride",
            True,
            "2 unexpected state_dict keys; the first is 'backbone.layer2.0.conv2.conv_offset",
        ),
        ("model.neck.upsample_cfg", {"mode": "bilinear"}, "upsample_cfg"),
        ("model.rpn_head.loss_cls", {"type": "CrossEntropyLoss", "use_sigmoid": False}, "use_sigmoid=False"),
        ("model.rpn_head.anchor_generator.type", "LegacyAnchorGenerator", "1.x"),
        ("model.rpn_head.anchor_generator.strides", [8, 16, 32, 64, 128], "the feature maps have strides"),
        ("model.rpn_head.anchor_scales", [8], "zoo's config file with --config"),
        ("model.roi_head.bbox_head.loss_cls", {"type": "SeesawLoss"}, "SeesawLoss"),
        ("model.test_cfg.rpn.nms.type", "soft_nms", "the supported types are nms"),
        ("model.data_preprocessor.pad_size_divisor", 1, "multiple of 32"),
        ("test_dataloader.dataset.pipeline.0.to_float32", True, "to_float32=True"),
        ("test_dataloader.dataset.pipeline.1.type", "CenterCrop", "CenterCrop"),
        ("test_dataloader.dataset.metainfo", {"classes": [*"abcd"]}, "num_classes is 3: pass --config"),
    ],
)
def test_import_rejects_an_unsupported_option_by_name(tmp_path, oracle, key_path, value, expected_message):
    with pytest.raises(CheckpointError) as error_info:
        load_detector(save_checkpoint(oracle, tmp_path / "model.pth", copy_config_with(CONFIG, key_path, value)))
    assert expected_message in str(error_info.value)


def list_key_paths(value, prefix=""):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [path for key in keys for path in (f"{prefix}{key}", *list_key_paths(value[key], f"{prefix}{key}."))]


@given(
    st.sampled_from(list_key_paths(CONFIG)), st.sampled_from([None, 0, -1, 3, 0.5, "text", [], {}, [[1]], {"type": []}])
)
def test_import_rejects_any_invalid_value_or_gives_finite_boxes(oracle_path, key_path, value):
    config_path = oracle_path.with_name("config.py")
    config_path.write_text(format_config(copy_config_with(CONFIG, key_path, value)))
    try:
        detector = load_detector(oracle_path, config_path)
    except CheckpointError as error:
        assert str(oracle_path) in str(error)
    else:
        assert run_detector(detector, PIXELS)[0].isfinite().all()


def test_import_takes_class_names_from_the_checkpoint_unless_a_config_file_is_given(tmp_path, oracle):
    config = copy_config_with(CONFIG, "test_dataloader.dataset.metainfo", {"classes": ("猫", "b", "c")})
    (config_path := tmp_path / "config.py").write_text(format_config(config))
    path = save_checkpoint(oracle, tmp_path / "model.pth", config, dataset_meta={"classes": ("x", "y", "z")})
    assert load_detector(path).spec.labels == ("x", "y", "z")
    assert load_detector(path, config_path).spec.labels == ("猫", "b", "c")


def test_import_labels_unnamed_classes_with_their_indices(tmp_path, oracle, oracle_path):
    path = save_checkpoint(oracle, tmp_path / "model.pth", CONFIG, CLASSES=("x",))
    assert load_detector(path).spec.labels == ("x", "1", "2")
    assert load_detector(oracle_path).spec.labels == ("0", "1", "2")


def test_import_uses_coco_names_for_an_unnamed_coco_dataset_of_80_classes(tmp_path):
    config = build_config(class_count=80)
    labels = load_detector(save_checkpoint(FasterRcnn(config), tmp_path / "model.pth", config)).spec.labels
    assert (labels[0], labels[39], labels[79]) == ("person", "bottle", "toothbrush")
