"""Derives bundles from an existing one, which is much faster than an export."""

import json
import shutil

import numpy as np
import onnx

from deformserve.export.bundle import MANIFEST_FILE, REFERENCE_CASES_FILE, read_manifest, write_manifest


def edit_manifest(directory, edit):
    """Rewrite the manifest in `directory` after `edit` mutates its decoded JSON."""
    manifest = json.loads((directory / MANIFEST_FILE).read_text())
    edit(manifest)
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest))


def _update_digests(directory):
    manifest = read_manifest(directory)
    return write_manifest(directory, manifest.spec, manifest.output_schema, manifest.artifacts)


def copy_with_labels(bundle, output_directory, name):
    """Copy `bundle` as model `name`. Each label starts with `name`, so that a response identifies the model."""

    def rename_model(manifest):
        manifest["spec"] |= {"name": name, "labels": [f"{name} {label}" for label in manifest["spec"]["labels"]]}

    edit_manifest(shutil.copytree(bundle, output_directory), rename_model)
    return output_directory


def corrupt_reference_outputs(bundle, output_directory):
    """Copy `bundle` with valid digests, but with reference boxes that make every artifact fail the parity check."""
    path = shutil.copytree(bundle, output_directory) / REFERENCE_CASES_FILE
    arrays = dict(np.load(path))
    np.savez(path, **{key: array + 50 * key.endswith("boxes") for key, array in arrays.items()})
    _update_digests(output_directory)
    return output_directory


def corrupt_weight(directory, file, weight_name, transform):
    """Apply `transform` to one weight of an ONNX `file`, as a faulty exporter would. Return the bundle."""
    model = onnx.load(directory / file)
    (tensor,) = [initializer for initializer in model.graph.initializer if initializer.name == weight_name]
    tensor.CopyFrom(onnx.numpy_helper.from_array(transform(onnx.numpy_helper.to_array(tensor)), weight_name))
    onnx.save(model, directory / file)
    return _update_digests(directory)
