"""Every interface exposes the parameters that `DetectParams` declares."""

import inspect
from collections.abc import Sequence
from typing import get_args, get_origin, get_type_hints

import numpy as np
import pytest

from deformserve.cli.commands.detect import detect
from deformserve.client import Choices
from deformserve.service.http.query import parse_query
from deformserve.service.schemas.errors import BadRequestError
from deformserve.service.schemas.params import PARAMETERS, DetectParams, convert_choices
from deformserve.service.schemas.validation import validate_params


def test_choices_match_detect_params():
    expected = {
        name: (Sequence[get_args(value_type)[0]] if get_origin(value_type) is tuple else value_type) | None
        for name, (_, value_type, *_) in PARAMETERS.items()
    }
    assert get_type_hints(Choices) == expected


def test_detect_command_has_an_option_for_every_parameter():
    # --overlays sets `overlay`.
    assert PARAMETERS.keys() - inspect.signature(detect).parameters.keys() == {"overlay"}


def test_validate_params_gives_same_result_for_choices_and_query_string():
    choices = Choices(
        threshold=np.float32(0.5), offsets=True, detections=np.arange(3), pixels=np.array([(5, 6.5)]), view="bins",
        layer=None,
    )  # fmt: skip
    expected = DetectParams(0.5, offsets=True, overlay=True, detections=(0, 1, 2), pixels=((5, 6.5),), view="bins")
    assert validate_params(convert_choices(choices)) == expected
    assert parse_query(b"threshold=.5&offsets=yes&detections=0,1&detections=2&pixel=5,6.5&view=bins") == expected
    assert validate_params({}) == parse_query(b"") == DetectParams()


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("depth", 4, "less than or equal to 3; got 4"),
        ("detections", [0, -1], "greater than or equal to 0; got -1"),
        ("pixel", [(1, 1)] * 33, "at most 32"),
        ("response_image_format", "png", "unknown parameter"),
    ],
)
def test_validate_params_names_the_invalid_parameter(name, value, reason):
    with pytest.raises(BadRequestError, match=f"^{name}: .*{reason}") as raised:
        validate_params({name: value})
    assert raised.value.details == {"parameter": name}
