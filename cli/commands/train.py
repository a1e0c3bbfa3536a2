import signal
from pathlib import Path
from typing import Annotated, Literal

import typer

from deformserve.cli.dataset_options import AnnotationsPath, ImageDirectory
from deformserve.models.training.config import BackboneName, PaperFamily, TrainingConfig


def train(
    family: Annotated[Literal[PaperFamily, "default"], typer.Argument()],
    annotations_path: AnnotationsPath,
    image_directory: ImageDirectory,
    steps: Annotated[int, typer.Option(min=1, help="The number of optimizer steps.")],
    output_path: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="A new .safetensors file.")],
    backbone: Annotated[BackboneName, typer.Option("--trunk", help="The backbone. resnet18 is faster.")] = "resnet50",
    long_side: Annotated[
        int, typer.Option("--size", min=32, max=4096, metavar="PIXELS", help="The long side of the resized images.")
    ] = 640,
    batch_size: Annotated[int, typer.Option("--batch", min=1, help="The number of images per step.")] = 4,
    learning_rate: Annotated[float, typer.Option("--rate", min=0, help="The peak learning rate.")] = 3e-4,
    seed: Annotated[int, typer.Option(min=0, max=2**31, help="Seeds initialization, sampling and augmentation.")] = 0,
    disable_offsets: Annotated[bool, typer.Option("--plain", help="Train the same model without offsets.")] = False,
    horizontal_flip: Annotated[
        bool, typer.Option("--mirror/--no-mirror", help="Random horizontal flips. Disable them for text or arrows.")
    ] = True,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run.")] = False,
    device: Annotated[str, typer.Option(help="auto (a GPU, or else the CPU), cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Train a detector on labeled images, and write a checkpoint for `export`."""
    if family == "default" and backbone != "resnet50":
        raise typer.BadParameter(
            f"the default detector's backbone is DETR's resnet50, not {backbone}", param_hint="--trunk"
        )
    from deformserve.cli.progress import CONSOLE_REPORTER, print_status
    from deformserve.models.training.run import TrainingStoppedError, train_to_file
    from deformserve.service.observability.logs import configure_logging
    from deformserve.service.settings import DEFAULT_MAX_PIXELS

    configure_logging("info")
    config = TrainingConfig(
        family=family, backbone=backbone, long_side=long_side, disable_offsets=disable_offsets, steps=steps,
        batch_size=batch_size, learning_rate=learning_rate, seed=seed, horizontal_flip=horizontal_flip,
    )  # fmt: skip
    received_signals: list[int] = []

    def install_signal_handlers() -> None:
        # The handler only records the signal, so that the current step completes and the saved state is consistent.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda received_signal, _: received_signals.append(received_signal))

    try:
        train_to_file(
            config,
            annotations_path,
            image_directory,
            output_path,
            resume=resume,
            device_name=device,
            max_pixels=DEFAULT_MAX_PIXELS,
            reporter=CONSOLE_REPORTER,
            on_start=install_signal_handlers,
            should_stop=lambda: bool(received_signals),
        )
    except TrainingStoppedError as error:
        print_status(f"{error}. To continue, run the same command with --resume")
        raise typer.Exit(128 + received_signals[0]) from None
    print(f"Wrote {output_path}")
