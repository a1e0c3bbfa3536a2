"""Draws narrow models with random options from the model zoo's configs, of MMDetection 3.x or 2.x."""

import random

from deformserve.models.importers.mmdetection.config import read_config

BASE_CONFIGS = {
    "faster-rcnn": "faster_rcnn/faster?rcnn_r50_fpn_1x_coco.py",
    "mask-rcnn": "mask_rcnn/mask?rcnn_r50_fpn_1x_coco.py",
    "cascade-rcnn": "cascade_rcnn/cascade?rcnn_r50_fpn_1x_coco.py",
    "htc": "htc/htc_r50_fpn_1x_coco.py",
    "atss": "atss/atss_r50_fpn_1x_coco.py",
    "gfl": "gfl/gfl_r50_fpn_1x_coco.py",
    "dyhead": "dyhead/atss_r50_fpn_dyhead_1x_coco.py",
    "fcos": "fcos/fcos_r50?caffe_fpn_gn-head_1x_coco.py",
    "vfnet": "vfnet/vfnet_r50_fpn_1x_coco.py",
    "reppoints": "reppoints/reppoints?moment_r50_fpn_1x_coco.py",
    "tood": "tood/tood_r50_fpn_1x_coco.py",
    "foveabox": "foveabox/fovea_r50_fpn_4x*1x_coco.py",
    "centernet": "centernet/centernet_r*18?dcnv2*140e_coco.py",
    "yolox": "yolox/yolox_s_8x*300e_coco.py",
    "rtmdet": "rtmdet/rtmdet_l_8xb32-300e_coco.py",
    "deformable-detr": "deformable_detr/deformable?detr_r50_16x*50e_coco.py",
    "dino": "dino/dino-4scale_r50_8xb2-12e_coco.py",
}
"""For each family, a pattern that matches its config in either version's zoo."""
_GROUP_NORM = {"type": "GN", "num_groups": 2}
_BOOLEANS = [True, False]


def _set_random(section, choose, **choices):
    """Set each key of `section` to a random element of its `choices`, and return `section`."""
    section.update({name: choose(options) for name, options in choices.items()})
    return section


def _sample_box_coder(choose):
    means, stds = [[0, 0, 0, 0], [0.05, -0.1, 0.1, 0]], [[0.1, 0.1, 0.2, 0.2], [0.05, 0.1, 0.1, 0.15]]
    return _set_random({"type": "DeltaXYWHBBoxCoder"}, choose, target_means=means, target_stds=stds)


def _randomize_backbone(backbone, choose, depths):
    """Return the output channel count of each stage."""
    _set_random(backbone, choose, depth=depths, base_channels=[4, 8, 12], stem_channels=[None, 6])
    _set_random(backbone, choose, style=["pytorch", "caffe"], dilations=[[1] * 4, [choose([1, 2]) for _ in range(4)]])
    _set_random(
        backbone, choose, norm_cfg=[{"type": "BN"}, {"type": "BN", "eps": 1e-2}, {"type": "GN", "num_groups": 2}]
    )
    backbone |= {"dcn": None, "stage_with_dcn": [False] * 4}
    if has_bottleneck := backbone["depth"] >= 50:
        backbone |= choose([{}, _set_random({"type": "ResNeXt"}, choose, groups=[1, 2, 4], base_width=[2, 4, 6])])
        dcn = _set_random(
            {}, choose, type=["DCN", "DCNv2"], deform_groups=[1, 2, 4], fallback_on_stride=[False, False, True]
        )
        backbone |= {"dcn": dcn, "stage_with_dcn": [choose([True, False]) for _ in range(4)]}
        context_block = {"cfg": {"type": "ContextBlock", "ratio": 0.25}, "position": "after_conv3"}
        _set_random(backbone, choose, plugins=[None, None, [context_block | {"stages": [False, True, False, True]}]])
    return [backbone["base_channels"] * (4 if has_bottleneck else 1) << stage for stage in range(4)]


def _randomize_neck(model, stage_channels, choose):
    """Return the neck's output channel count and strides."""
    if model["type"] in ("FasterRCNN", "CascadeRCNN") and choose([True, False, False]):
        strides, output_stride = choose([([1, 2, 2, 2], 32), ([1, 2, 2, 1], 16), ([1, 2, 1, 1], 8)])
        model["neck"], model["backbone"]["out_indices"], model["backbone"]["strides"] = None, [3], strides
        return stage_channels[3], [output_stride]
    has_dyhead = isinstance(model["neck"], list)
    first_stage, start_level = choose([0, 1]), choose([0, 1])
    model["backbone"]["out_indices"] = list(range(first_stage, 4))
    neck = model["neck"] = {"type": "FPN", "in_channels": stage_channels[first_stage:], "start_level": start_level}
    _set_random(
        neck,
        choose,
        out_channels=[32] if has_dyhead else [8, 12],
        num_outs=range(4 - first_stage - start_level, 7 - first_stage - start_level),
    )
    _set_random(neck, choose, add_extra_convs=[False, True, "on_input", "on_lateral", "on_output"])
    _set_random(neck, choose, relu_before_extra_convs=[True, False], norm_cfg=[None, None, _GROUP_NORM])
    if has_dyhead:
        dyhead = {"type": "DyHead", "in_channels": 32, "out_channels": 32, "num_blocks": choose([1, 2])}
        model["neck"] = [neck, dyhead]
    return neck["out_channels"], [4 << first_stage + start_level + level for level in range(neck["num_outs"])]


def _randomize_two_stage_heads(model, channels, strides, class_count, choose):
    anchor_scales = choose([{"scales": [4]}, {"scales": [2, 5]}, {"octave_base_scale": 3, "scales_per_octave": 2}])
    anchors = {"type": "AnchorGenerator", "strides": strides} | anchor_scales
    _set_random(anchors, choose, ratios=[[0.5, 1, 2], [1], [0.3, 2.5]], center_offset=[0, 0.5])
    model["rpn_head"] |= {"in_channels": channels, "feat_channels": choose([8, 16]), "anchor_generator": anchors}
    _set_random(model["test_cfg"]["rpn"], choose, nms_pre=[30, 300], max_per_img=[40, 200], min_bbox_size=[0, 12])

    roi_align = _set_random({"type": "RoIAlign"}, choose, aligned=[True, False])
    deformable_pool = {"output_channels": channels, "deform_fc_channels": 12}
    _set_random(deformable_pool, choose, type=["DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"], gamma=[0.1, 0.2])
    layer = _set_random(
        choose([roi_align, deformable_pool]), choose, output_size=[3, 5, 7], sampling_ratio=[0, 0, 1, 2, 3]
    )
    roi_head = model["roi_head"]
    stride_prefixes = [strides[:count] for count in range(1, len(strides) + 1)]
    _set_random(roi_head["bbox_roi_extractor"], choose, featmap_strides=stride_prefixes, finest_scale=[20, 56])
    roi_head["bbox_roi_extractor"] |= {"roi_layer": layer, "out_channels": channels}
    for head in roi_head["bbox_head"] if isinstance(roi_head["bbox_head"], list) else [roi_head["bbox_head"]]:
        head |= {"in_channels": channels, "roi_feat_size": layer["output_size"], "num_classes": class_count}
        _set_random(
            head,
            choose,
            fc_out_channels=[16, 24],
            reg_class_agnostic=[True, False],
            bbox_coder=[_sample_box_coder(choose)],
        )
    if "mask_head" in roi_head:
        roi_head["mask_roi_extractor"] |= {"out_channels": channels, "featmap_strides": strides[:1]}
        for head in roi_head["mask_head"] if isinstance(roi_head["mask_head"], list) else [roi_head["mask_head"]]:
            head |= {"in_channels": channels, "conv_out_channels": channels, "num_classes": class_count, "num_convs": 1}
    if "semantic_head" in roi_head:
        level, extractor = choose(range(len(strides))), roi_head["semantic_roi_extractor"]
        roi_head["semantic_head"] |= {"in_channels": channels, "conv_out_channels": channels, "num_classes": 2}
        roi_head["semantic_head"] |= {"num_ins": len(strides), "fusion_level": level, "num_convs": choose([1, 2])}
        extractor |= {"out_channels": channels, "featmap_strides": [strides[level]]}
        extractor["roi_layer"]["output_size"] = layer["output_size"] * choose([1, 2])
        roi_head["mask_roi_extractor"]["roi_layer"]["output_size"] = extractor["roi_layer"]["output_size"]


def _randomize_dense_head(model, channels, strides, class_count, choose):
    head, level_count = model["bbox_head"], len(strides)
    head |= {
        "in_channels": channels,
        "num_classes": class_count,
        "norm_cfg": {"type": "GN", "num_groups": choose([1, 2])},
    }
    _set_random(head, choose, feat_channels=[8, 16], stacked_convs=[1, 2, 3])
    _set_random(model["test_cfg"], choose, nms_pre=[20, 1000])
    if "anchor_generator" in head or model["type"] == "VFNet":
        generator = head["anchor_generator"] = {"type": "AnchorGenerator", "ratios": [1], "scales_per_octave": 1}
        _set_random(generator, choose, strides=[strides], octave_base_scale=[4, 8], center_offset=[0, 0.5])
    if model["type"] in ("FCOS", "VFNet", "FOVEA"):
        ranges = [(-1 if level == 0 else 24 << level, 48 << level) for level in range(max(2, level_count))]
        head |= {"strides": strides, "scale_ranges" if model["type"] == "FOVEA" else "regress_ranges": ranges}
        _set_random(
            head, choose, dcn_on_last_conv=[True, True, False], norm_cfg=[_GROUP_NORM, None], conv_bias=["auto", True]
        )
    match model["type"]:
        case "GFL":
            _set_random(head, choose, reg_max=[7, 16])
        case "ATSS":
            _set_random(head, choose, bbox_coder=[_sample_box_coder(choose)], pred_kernel_size=[1, 3])
            head |= choose([{}, {"stacked_convs": 0, "feat_channels": channels}])
        case "FCOS":
            _set_random(head, choose, norm_on_bbox=_BOOLEANS, centerness_on_reg=_BOOLEANS)
        case "VFNet":
            _set_random(head, choose, bbox_norm_type=["reg_denom", "stride"], use_atss=_BOOLEANS)
        case "FOVEA":
            head |= {"feat_channels": channels, "base_edge_list": [choose([2, 3]) * stride for stride in strides]}
            _set_random(head, choose, with_deform=[True, True, False], deform_groups=[1, 2, 4])
        case "TOOD":
            _set_random(head, choose, num_dcn=[0, 1, 2], anchor_type=["anchor_free", "anchor_based"])
            head["bbox_coder"] = _sample_box_coder(choose)
        case "RepPointsDetector":
            _set_random(head, choose, point_strides=[strides], point_feat_channels=[8, 12], point_base_scale=[3, 4])
            _set_random(head, choose, transform_method=["moment", "minmax", "partial_minmax"], center_init=_BOOLEANS)
            _set_random(head, choose, use_grid_points=[True, False, False], norm_cfg=[_GROUP_NORM, None])


def _randomize_centernet(model, stage_channels, class_count, choose):
    widths, plural = choose([[16, 12, 8], [8, 8]]), "s" * ("in_channels" in model["neck"])
    model["neck"] |= {f"in_channel{plural}": stage_channels[3], "use_dcn": choose([True, True, False])}
    model["neck"] |= {"num_deconv_filters": widths, "num_deconv_kernels": [4] * len(widths)}
    model["bbox_head"] |= {
        f"in_channel{plural}": 8,
        f"feat_channel{plural}": choose([8, 12]),
        "num_classes": class_count,
    }
    _set_random(model["test_cfg"], choose, topk=[20, 50], local_maximum_kernel=[3, 5])


def _randomize_csp_detector(model, class_count, choose):
    backbone, neck, head, is_yolox = model["backbone"], model["neck"], model["bbox_head"], model["type"] == "YOLOX"
    _set_random(backbone, choose, arch=["P5", "P5", "P6"], widen_factor=[0.0625, 0.125], deepen_factor=[0.167, 0.33])
    widths = [256, 512, 1024] if backbone["arch"] == "P5" else [256, 512, 768, 1024]
    backbone["out_indices"], strides = list(range(2, 2 + len(widths))), [8 << level for level in range(len(widths))]
    backbone["spp_kernal_sizes" if is_yolox else "spp_kernel_sizes"] = choose([[5, 9, 13], [3, 7]])
    neck["in_channels"] = [int(width * backbone["widen_factor"]) for width in widths]
    _set_random(neck, choose, out_channels=[8, 16], num_csp_blocks=[1, 2])
    head |= {"in_channels": neck["out_channels"], "feat_channels": neck["out_channels"], "num_classes": class_count}
    _set_random(head, choose, stacked_convs=[1, 2])
    for part in (backbone, neck, head):
        _set_random(part, choose, use_depthwise=_BOOLEANS, norm_cfg=[{"type": "BN"}, {"type": "BN", "eps": 1e-2}])
    (head if is_yolox else head["anchor_generator"])["strides"] = strides
    if not is_yolox:
        _set_random(backbone, choose, channel_attention=_BOOLEANS, expand_ratio=[0.5, 0.75])
        _set_random(head, choose, exp_on_reg=_BOOLEANS, with_objectness=_BOOLEANS, pred_kernel_size=[1, 3])
        head["share_conv"], head["anchor_generator"]["offset"] = not head["use_depthwise"], choose([0, 0.5])


def _randomize_detr(model, stage_channels, class_count, choose):
    head, is_version_3 = model["bbox_head"], "encoder" in model
    options, transformer = (model, model) if is_version_3 else (head, head["transformer"])
    if model["type"] != "DINO":
        _set_random(options, choose, with_box_refine=_BOOLEANS, as_two_stage=_BOOLEANS)
    if not is_version_3:
        # In 2.x, two stages require box refinement.
        options["with_box_refine"] |= options["as_two_stage"]
    # MMDetection's embedding of a proposal has a fixed width, as have the layers of 2.x.
    width = choose([16, 32]) if is_version_3 and not options["as_two_stage"] else 256
    first_stage, level_count = choose([(1, 4), (1, 3), (2, 3)])
    attention = _set_random({"num_levels": level_count}, choose, num_heads=[2, 4], num_points=[2, 4])
    model["backbone"]["out_indices"] = list(range(first_stage, 4))
    model["neck"] |= {"in_channels": stage_channels[first_stage:], "out_channels": width, "num_outs": level_count}
    model["neck"]["norm_cfg"], transformer["num_feature_levels"] = _GROUP_NORM, level_count
    head |= {"num_classes": class_count} | ({"embed_dims": width} if is_version_3 else {})
    _set_random(
        options["positional_encoding"], choose, num_feats=[width // 2], offset=[0, -0.5], temperature=[20, 10000]
    )
    _set_random(model["test_cfg"], choose, max_per_img=[10, 20])
    options["num_queries" if is_version_3 else "num_query"] = choose([20, 30])
    if not is_version_3:
        transformer["two_stage_num_proposals"] = 25
    for stack in (transformer["encoder"], transformer["decoder"]):
        stack["num_layers"], layer = choose([1, 2, 3]), stack["layer_cfg" if is_version_3 else "transformerlayers"]
        (layer["ffn_cfg"] if is_version_3 else layer)["feedforward_channels"] = choose([24, 40])
        if is_version_3:
            layer["ffn_cfg"]["embed_dims"] = width
            attentions = [layer[name] for name in ("self_attn_cfg", "cross_attn_cfg") if name in layer]
        else:
            attentions = layer["attn_cfgs"] if isinstance(layer["attn_cfgs"], list) else [layer["attn_cfgs"]]
        for section in attentions:
            section |= {"embed_dims": width, "num_heads": attention["num_heads"]}
        attentions[-1] |= attention


def _randomize_nms(test_config, choose):
    _set_random(test_config, choose, score_thr=[0.01, 0.05], max_per_img=[20, 100])
    soft_nms = _set_random({"type": "soft_nms"}, choose, method=["naive", "linear", "gaussian"], min_score=[1e-3, 0.02])
    test_config["nms"] = _set_random(choose([{"type": "nms"}] * 2 + [soft_nms]), choose, iou_threshold=[0.5, 0.65])


def _randomize_pipeline(model, pipeline, choose):
    if is_version_3 := "data_preprocessor" in model:
        _set_random(model["data_preprocessor"], choose, bgr_to_rgb=_BOOLEANS)
    if model["type"] == "CenterNet":
        return
    resize = pipeline[1] if is_version_3 else pipeline[1]["transforms"][0]
    is_csp, is_detr = model["type"] in ("YOLOX", "RTMDet"), "DETR" in model["type"] or model["type"] == "DINO"
    scale = choose([(256, 256), (192, 192)] if is_csp else [(333, 200), (200, 333), (256, 256), (700, 150)])
    pipeline[1]["scale" if is_version_3 else "img_scale"], resize["keep_ratio"] = scale, choose([True, True, False])
    if model["type"] == "RTMDet":
        pipeline[2]["size"] = scale
    if is_version_3 and not (is_csp or is_detr):
        _set_random(model["data_preprocessor"], choose, pad_size_divisor=[32, 64])
        # Pillow 12 and 13 round differently when they shrink one axis and enlarge the other.
        _set_random(resize, choose, backend=["cv2", "cv2", "pillow" if resize["keep_ratio"] else "cv2"])
        pads = [{"pad_to_square": True, "pad_val": 60}, {"size_divisor": 16, "pad_val": {"img": (10, 120, 240)}}]
        pad_steps = choose([[], [], [{"type": "Pad"} | choose(pads)]])
        # MMDetection fails on the mask of a box that lies in the padding.
        pipeline[2:2] = [] if "mask_head" in model.get("roi_head", {}) else pad_steps


def sample_config(config_directory, family, seed, depths=(18, 34, 50, 50, 50, 101, 152)):
    """Return a config of `family` with options drawn from `seed`, or None if the zoo's version lacks that family."""
    if (base_path := next(config_directory.glob(BASE_CONFIGS[family]), None)) is None:
        return None
    choose, config = random.Random(f"{family} {seed}").choice, read_config(base_path)
    model, class_count, is_version_3 = config["model"], choose([1, 3, 7]), "test_dataloader" in config
    if family in ("yolox", "rtmdet"):
        _randomize_csp_detector(model, class_count, choose)
    elif family in ("centernet", "deformable-detr", "dino"):
        randomize_parts = _randomize_centernet if family == "centernet" else _randomize_detr
        randomize_parts(model, _randomize_backbone(model["backbone"], choose, depths), class_count, choose)
    else:
        channels, strides = _randomize_neck(model, _randomize_backbone(model["backbone"], choose, depths), choose)
        randomize_heads = _randomize_two_stage_heads if "roi_head" in model else _randomize_dense_head
        randomize_heads(model, channels, strides, class_count, choose)
    if "nms" in (test_config := model["test_cfg"].get("rcnn", model["test_cfg"])):
        _randomize_nms(test_config, choose)
    pipeline = (config["test_dataloader"]["dataset"] if is_version_3 else config["data"]["test"])["pipeline"]
    _randomize_pipeline(model, pipeline, choose)
    dataset, names = {"type": "CocoDataset", "pipeline": pipeline}, [f"class {index}" for index in range(class_count)]
    if not is_version_3:
        return {"model": model, "data": {"test": dataset | {"classes": names}}}
    return {
        "default_scope": "mmdet",
        "model": model,
        "test_dataloader": {"dataset": dataset | {"metainfo": {"classes": names}}},
    }
