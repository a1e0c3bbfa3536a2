"""Loads a bundle's artifact, and runs the parity check on the bundle's reference cases."""

import logging
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from packaging.version import Version

from deformserve.export.bundle import REFERENCE_CASES_FILE, Bundle, Manifest
from deformserve.export.parity import OutputErrors, check_parity
from deformserve.export.reference_cases import load_reference_cases
from deformserve.export.runtime.backends import BACKENDS
from deformserve.export.runtime.batch import Runtime
from deformserve.export.runtime.target import ExecutionTarget, UnavailableError

logger = logging.getLogger(__name__)

Loader = Callable[[Path, Manifest, ExecutionTarget, int], Runtime]
"""Opens an artifact's file on a target, with a CPU thread count."""


def open_runtime(bundle: Bundle, target: ExecutionTarget, threads: int) -> Runtime:
    """Return a runtime for `target`, without the parity check."""
    artifact, backend = bundle.manifest.find_artifact(target), BACKENDS[target.runtime]
    if artifact is None:
        raise UnavailableError(f"the bundle has no artifact for {target}")
    if target.runtime == artifact.format:
        installed_version = import_module(backend.library).__version__
        if Version(installed_version).release < Version(artifact.min_version).release:
            raise UnavailableError(
                f"{artifact.file} requires {backend.library} {artifact.min_version} or later;"
                f" the installed version is {installed_version}"
            )
    loader: Loader = resolve_name(backend.loader)
    return loader(Path(bundle.paths[artifact.file]), bundle.manifest, target, threads)


def _load_and_verify(bundle: Bundle, target: ExecutionTarget, threads: int) -> tuple[Runtime, OutputErrors]:
    runtime = open_runtime(bundle, target, threads)
    cases = load_reference_cases(Path(bundle.paths[REFERENCE_CASES_FILE]), bundle.manifest.spec.input)
    if target.gpu is not None:
        # Capture first, so that the check tests the CUDA graphs that will serve, on inputs other than the capture's.
        for batch, _ in cases:
            runtime.warm_up_shape(batch.padded_size, len(batch.images))
    return runtime, check_parity(runtime, target, cases)


def load_runtime(bundle: Bundle, target: ExecutionTarget, threads: int) -> Runtime:
    """Return a runtime for `target` that uses `threads` CPU threads and has passed the parity check.

    Raises:
        UnavailableError: if the bundle, the installed libraries or the device cannot run `target`.
        ParityError: if the check fails.
    """
    return _load_and_verify(bundle, target, threads)[0]


def verify_artifact(bundle: Bundle, target: ExecutionTarget, threads: int) -> OutputErrors:
    """Run the check of `load_runtime`, and return its errors by tolerance class, which can be pickled."""
    return _load_and_verify(bundle, target, threads)[1]


def find_first_usable[Result](
    targets: Sequence[ExecutionTarget], try_target: Callable[[ExecutionTarget], Result]
) -> tuple[ExecutionTarget, Result]:
    """Return the first target for which `try_target` does not raise, and its result. Log each skipped target.

    Raises:
        UnavailableError: with every target's error, if all fail.
    """
    failures = []
    for target in targets:
        try:
            return target, try_target(target)
        except Exception as error:  # Each runtime has its own exception types, and any of them excludes this target.
            failures.append(f"{target}: {error}")
            if len(failures) < len(targets):
                logger.warning("Skipping %s", failures[-1])
    raise UnavailableError("; ".join(failures))


def load_first_usable(
    bundle: Bundle, targets: Sequence[ExecutionTarget], threads: int
) -> tuple[ExecutionTarget, Runtime]:
    """Return the first of `targets` that loads and passes the parity check, and its runtime."""
    return find_first_usable(targets, lambda target: load_runtime(bundle, target, threads))
