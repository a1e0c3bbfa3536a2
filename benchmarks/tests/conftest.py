from tests.support.fixtures import bundle, checkpoint, export_once, run_directory  # noqa: F401
