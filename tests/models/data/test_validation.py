"""The validation of annotation files that `eval` and `train` share."""

import json
import shutil

import numpy as np
import pytest

from deformserve.models.data.annotations import read_annotations
from deformserve.models.data.box_format import detect_format_mismatch
from deformserve.models.data.validation import load_validated_labels
from deformserve.models.errors import DeformserveError
from tests.support.images import SHARED_DIRECTORY, encode_with_orientation, make_image, requires_shared_data
from tests.support.shapes import CATEGORY_NAMES, write_shapes


@pytest.fixture(scope="module")
def annotations_path(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), 4, seed=0)


@pytest.fixture
def document(annotations_path):
    return json.loads(annotations_path.read_text())


@pytest.fixture
def validate_document(annotations_path, tmp_path, caplog):
    """A function that validates a label document against a copy of the images. It logs its status lines."""
    caplog.set_level("INFO")
    shutil.copytree(annotations_path.parent, tmp_path, dirs_exist_ok=True)

    def write_and_validate(document):
        (tmp_path / "labels.json").write_text(json.dumps(document))
        return load_validated_labels(tmp_path / "labels.json", tmp_path)

    return write_and_validate


def convert_to_corners(x, y, width, height):
    return [x, y, x + width, y + height]


def convert_to_center(x, y, width, height):
    return [x + width / 2, y + height / 2, width, height]


def normalize_box(x, y, width, height):
    return [x / 160, y / 120, width / 160, height / 120]


@pytest.mark.parametrize(
    ("key", "index", "fields", "message"),
    [
        ("annotations", 1, {"bbox": [5, 5, -3, 9]}, r"annotation 1, in 0\.png, has a negative side"),
        ("annotations", 1, {"bbox": [150, 100, 158, 118]}, r"annotation 1, in 0\.png, has its center outside"),
        ("annotations", 1, {"bbox": [5, float("nan"), 3, 9]}, r"annotation 1, in 0\.png, is not finite"),
        ("annotations", 1, {"bbox": [5, 5, 3, 9, 0.5]}, r"annotation 1, in 0\.png, has 5 values"),
        ("images", 2, {"file_name": "gone.png"}, r"gone\.png is labeled"),
        (
            "images",
            3,
            {"width": 320},
            r"3\.png is 160 x 120 after its EXIF orientation, but its labels are for 320 x 120",
        ),
        ("images", 3, {"width": 320, "height": None}, "labels are for 320 x 120"),
    ],
)
def test_validation_names_an_invalid_entry(document, validate_document, key, index, fields, message):
    document[key][index] |= fields
    with pytest.raises(DeformserveError, match=message):
        validate_document(document)


def test_validation_rejects_truncated_pixel_data(document, validate_document, tmp_path):
    (tmp_path / "3.png").write_bytes((tmp_path / "3.png").read_bytes()[:2000])
    with pytest.raises(DeformserveError, match=r"3\.png: "):
        validate_document(document)


def test_validation_compares_the_size_after_exif_orientation(document, validate_document, tmp_path):
    (tmp_path / "3.png").write_bytes(encode_with_orientation(make_image(), 6, "JPEG"))
    assert validate_document(document).images[3].size == (160, 120)


@pytest.mark.parametrize(
    ("convert", "image_ids", "message"),
    [
        (normalize_box, range(4), "normalized to 0..1"),
        (normalize_box, [2], r"in 2\.png, appear to be normalized"),
        (convert_to_corners, range(4), r"\[x1, y1, x2, y2\]"),
    ],
)
def test_validation_names_another_box_format(document, validate_document, convert, image_ids, message):
    for annotation in document["annotations"]:
        if annotation["image_id"] in image_ids:
            annotation["bbox"] = convert(*annotation["bbox"])
    with pytest.raises(DeformserveError, match=message):
        validate_document(document)


@pytest.mark.parametrize(
    ("box", "area", "expected"),
    [
        ([10, 7, 140, 110], None, None),
        ([10, 7, 150, 117], None, "[x1, y1, x2, y2]"),
        # It fits the image in either format, and only its area distinguishes them.
        ([10, 7, 50, 57], 40 * 50, "[x1, y1, x2, y2]"),
        ([10, 7, 150, 117], 150 * 117, None),
        ([140, 50, 30, 40], None, None),
    ],
)
def test_format_detection_in_a_file_with_one_box(box, area, expected):
    arrays = np.array([box], float), np.array([area], float), np.array([0]), np.array([[160, 120]])
    assert getattr(detect_format_mismatch(*arrays), "description", None) == expected


@requires_shared_data
@pytest.mark.parametrize("split", ["train", "val"])
def test_format_detection_accepts_each_coco_image_and_rejects_converted_files(split):
    labels = read_annotations(SHARED_DIRECTORY / "coco" / f"{split}.json")
    indices_by_id = {image.id: index for index, image in enumerate(labels.images)}
    sizes = np.array([(image.width, image.height) for image in labels.images])
    boxes = np.array([annotation.bbox for annotation in labels.annotations])
    indices = np.array([indices_by_id[annotation.image_id] for annotation in labels.annotations])
    areas = np.array([annotation.area for annotation in labels.annotations])
    for mask in (indices >= 0, *(indices == index for index in set(indices))):
        assert detect_format_mismatch(boxes[mask], areas[mask], indices[mask], sizes) is None
    for convert, expected in ((convert_to_corners, "x2, y2"), (convert_to_center, "center x")):
        converted = np.stack(convert(*boxes.T), 1)
        assert expected in detect_format_mismatch(converted, converted[:, 2:].prod(1), indices, sizes).description


def test_validation_accepts_a_placeholder_box_and_a_box_past_the_edge(document, validate_document):
    document["annotations"] = [
        {"image_id": 0, "category_id": 1, "bbox": [0, 0, 1, 1]},
        {"image_id": 1, "category_id": 1, "bbox": [140, -10, 30, 40]},
    ]
    assert [labeled_object.box for labeled_object in validate_document(document).objects] == [
        (0, 0, 1, 1),
        (140, -10, 30, 40),
    ]


def test_validation_reports_a_crowd_only_category_and_rejects_a_crowd_only_file(document, validate_document, caplog):
    for annotation in document["annotations"]:
        annotation["iscrowd"] = int(annotation["category_id"] == 2)
    validate_document(document)
    assert "Every object of cross is a crowd" in caplog.text
    for annotation in document["annotations"]:
        annotation["iscrowd"] = 1
    with pytest.raises(DeformserveError, match="every object is a crowd"):
        validate_document(document)


@pytest.mark.parametrize("fields", [{"bbox": []}, {"bbox": None}, {}, {"bbox": [5, 5, 0, 9]}])
def test_validation_names_and_excludes_an_empty_box(document, validate_document, caplog, fields):
    expected = validate_document(document)
    document["annotations"].append(annotation := {"id": 99, "image_id": 1, "category_id": 1} | fields)
    assert validate_document(document) == expected
    assert "of annotation 99, in 1.png, has no area" in caplog.text
    with pytest.raises(DeformserveError, match="no annotation with a box"):
        validate_document(document | {"annotations": [annotation]})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"attributes": {"rotation": 90.0}, "segmentation": []}, (70, 30, 20, 40)),
        ({"attributes": {"rotation": 330}}, (57.68, 31.34, 44.64, 37.32)),
        ({"attributes": {"rotation": "left"}}, (60, 40, 40, 20)),
        ({"attributes": {"rotation": 90}, "segmentation": [[60, 40, 100, 40, 80, 60]]}, (60, 40, 40, 20)),
        ({"attributes": ["occluded"]}, (60, 40, 40, 20)),
    ],
)
def test_validation_replaces_a_rotated_box_with_its_bounds(document, validate_document, fields, expected):
    document["annotations"][0] |= {"bbox": [60, 40, 40, 20]} | fields
    assert validate_document(document).objects[0].box == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("parent_name", ["shapes", "cross"])
def test_validation_removes_an_unused_parent_category(document, validate_document, parent_name):
    expected_objects = validate_document(document).objects
    categories = [category | {"supercategory": parent_name} for category in document["categories"]]
    parent, unused_child = {"id": 0, "name": parent_name, "supercategory": "none"}, {"id": 9, "name": "star"}
    labels = validate_document(document | {"categories": [parent, *categories, unused_child]})
    assert [(category.id, category.name) for category in labels.categories] == [
        *enumerate(CATEGORY_NAMES, 1),
        (9, "star"),
    ]
    assert labels.objects == expected_objects


def test_validation_merges_categories_that_have_the_same_name(document, validate_document):
    document["categories"][2]["name"] = " ring "
    labels = validate_document(document)
    assert [category.name for category in labels.categories] == ["ring", "cross"]
    assert {labeled_object.category_id for labeled_object in labels.objects} == {2, 3}


def test_validation_matches_an_id_that_is_a_string_in_one_list_only(document, validate_document):
    expected = validate_document(document)
    for image in document["images"]:
        image["id"] = str(image["id"])
    for annotation in document["annotations"]:
        annotation["category_id"] = str(annotation["category_id"])
    assert validate_document(document) == expected


@requires_shared_data
@pytest.mark.parametrize("name", ["rotated", "same_name_parent", "empty_bbox", "storage_path", "project_subdir"])
def test_validation_gives_the_expected_labels_for_a_regression_file(name):
    directory = SHARED_DIRECTORY / "regressions" / "labels"
    labels = load_validated_labels(directory / f"{name}.json", directory)
    assert labels.images == [(directory / "images" / "a.jpg", (256, 192))]
    assert [(category.id, category.name) for category in labels.categories] == [(1, "person")]
    assert [labeled_object.box for labeled_object in labels.objects] == [pytest.approx((10, 7, 173, 184))]
