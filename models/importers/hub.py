"""Published weights, each at a pinned revision."""

import logging
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

from deformserve.models.errors import CheckpointError

logger = logging.getLogger(__name__)

# Users of a slow mirror set a huge HF_HUB_ETAG_TIMEOUT, and httpcore2 raises OverflowError above 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)


class HubModel(NamedTuple):
    """A repository on the Hugging Face Hub, at one commit."""

    name: str
    revision: str

    def fetch_file(self, filename: str) -> Path:
        """Return the path of `filename` in the Hugging Face cache, and download it if it is not cached.

        Raises:
            CheckpointError: if the download fails.
        """
        if isinstance(cached_path := try_to_load_from_cache(self.name, filename, revision=self.revision), str):
            return Path(cached_path)
        logger.info("Downloading %s of %s", filename, self.name)
        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except Exception as error:  # The hub's HTTP and Xet clients each raise their own exception types.
            raise CheckpointError(
                f"could not download {filename} of {self.name} from the Hugging Face Hub, which is needed once: {error}"
            ) from error


DETR = HubModel("facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b")
BACKBONES = {
    "resnet18": HubModel("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"),
    "resnet50": HubModel("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"),
}
