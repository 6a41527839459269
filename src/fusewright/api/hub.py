"""Files on the Hugging Face Hub."""

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from fusewright.errors import ModelError, UnsupportedError


@dataclass(frozen=True)
class HubFile:
    repository: str
    kind: str  # This is the kind of repository, usually "model".
    revision: str | None
    path: str

    @staticmethod
    def at(location: object) -> "HubFile | None":
        """Return the file that `hf://OWNER/REPO[@REVISION]/PATH` names; None for any other kind of location."""
        if not (isinstance(location, str) and location.startswith(("hf://", "http://", "https://"))):
            return None
        if not location.startswith("hf://"):
            raise ModelError(f"{location!r} is a web address; download it, or write hf://OWNER/REPO/PATH")
        mistake = f"{location!r} names no file on the Hugging Face Hub; write hf://OWNER/REPO/PATH"
        try:
            from huggingface_hub import parse_hf_uri
        except ImportError:
            raise UnsupportedError(
                "hf:// needs the [hub] extra; install it with: pip install 'huggingface_hub>=1.14'"
            ) from None
        try:
            uri = parse_hf_uri(location)
        except ValueError as error:
            raise ModelError(f"{mistake} ({error})") from None
        if not (uri.is_repo and uri.path_in_repo):
            raise ModelError(mistake)
        return HubFile(uri.id, uri.type, uri.revision, uri.path_in_repo)

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download

        kind = {} if self.kind == "model" else {"repo_type": self.kind}
        try:
            return Path(hf_hub_download(self.repository, self.path, revision=self.revision, **kind))
        except Exception as error:  # It lets through those of its HTTP library, which differs between its versions.
            raise ModelError(f"cannot download {self.path} from {self.repository}: {error}") from None

    def download_if_there(self) -> Path | None:
        """Without a network, a file counts as absent only if the Hub has said so before."""
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            return self.download()
        except ModelError as error:
            cached = try_to_load_from_cache(self.repository, self.path, revision=self.revision, repo_type=self.kind)
            if isinstance(error.__context__, RemoteEntryNotFoundError) or cached is _CACHED_NO_EXIST:
                return None
            raise

    def download_beside(self, location: str) -> Path:
        return replace(self, path=str(PurePosixPath(self.path).parent / location)).download()
