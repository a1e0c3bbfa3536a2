"""Derives a command's options from the request parameters."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from deformserve.service.schemas.params import PARAMETERS


def _parse_ranks(text: str) -> list[int]:
    return [int(rank) for rank in text.split(",")]


def _parse_pixel(text: str) -> tuple[float, float]:
    x, y = map(float, text.split(","))
    return x, y


# Typer cannot parse these parameters' tuple types. A list type makes an option repeatable.
_CUSTOM_OPTIONS: dict[str, tuple[Any, dict[str, Any]]] = {
    "detections": (Any, {"parser": _parse_ranks, "metavar": "0,1,..."}),
    "pixels": (list[Any] | None, {"parser": _parse_pixel, "metavar": "X,Y"}),
}


def _build_option(name: str, panel: str | None) -> inspect.Parameter:
    query_name, value_type, default, spec = PARAMETERS[name]
    flag = query_name.replace("_", "-")
    annotation, arguments = _CUSTOM_OPTIONS.get(name, (value_type | None, {"min": spec.minimum, "max": spec.maximum}))
    declaration = f"--{flag}/--no-{flag}" if default is True else f"--{flag}"
    option = typer.Option(declaration, help=spec.description, rich_help_panel=panel, **arguments)
    return inspect.Parameter(
        name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=None if spec.is_presence_significant or name in _CUSTOM_OPTIONS else default,
        annotation=Annotated[annotation, option],
    )


def add_request_options[Command: Callable[..., None]](
    *names: str, after: str, panel: str | None = None
) -> Callable[[Command], Command]:
    """Return a decorator that adds options to a command, which receives them as `**choices`.

    Args:
        names: fields of `DetectParams`.
        after: the command's parameter that they follow in the help.
        panel: the title of their section in the help.
    """

    def decorate_command(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "choices"]
        index = list(signature.parameters).index(after) + 1
        parameters[index:index] = [_build_option(name, panel) for name in names]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate_command
