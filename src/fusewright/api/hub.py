"""Files on the Hugging Face Hub."""

import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from fusewright.errors import ModelError, UnsupportedError


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str | None
    path: str

    @staticmethod
    def at(location: object) -> "HubFile | None":
        """The file that `hf://OWNER/REPO[@REVISION]/PATH` names; None for any other kind of location."""
        if not (isinstance(location, str) and location.startswith(("hf://", "http://", "https://"))):
            return None
        if not (match := re.fullmatch(r"hf://([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", location)):
            raise ModelError(
                f"{location!r} names no file on the Hugging Face Hub; download it, or write hf://OWNER/REPO/PATH"
            )
        return HubFile(match[1], match[2], match[3])

    def download(self) -> Path:
        try:
            from huggingface_hub import hf_hub_download
        except ImportError:
            raise UnsupportedError(
                "hf:// needs the [hub] extra; install it with: pip install huggingface_hub"
            ) from None
        try:
            return Path(hf_hub_download(self.repository, self.path, revision=self.revision))
        except Exception as error:  # it lets through those of its HTTP library, which differs between its versions
            raise ModelError(f"cannot download {self.path} from {self.repository}: {error}") from None

    def download_beside(self, location: str) -> Path:
        return replace(self, path=str(PurePosixPath(self.path).parent / location)).download()
