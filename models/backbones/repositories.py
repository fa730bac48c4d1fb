"""A model's files: in a local folder, or on the Hugging Face hub at one commit."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Repository:
    """``name`` is a hub id, pinned to the commit ``revision``, or a folder, which has none."""

    name: str
    revision: str | None = None

    @classmethod
    def find(cls, source: str) -> Self:
        """Resolve a folder, ``ID`` or ``ID@revision``. What is cached needs no network."""
        if Path(source).is_dir():
            return cls(source)
        if Path(source).is_absolute() or source.startswith("."):
            raise OSError("there is no such folder")
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        name, _, revision = source.partition("@")
        revision = revision or "main"
        for file in _WEIGHT_FILES:
            if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
                return cls(name, Path(path).parent.name)
        _require_access(name, revision)
        return cls(name, Path(hf_hub_download(name, "config.json", revision=revision)).parent.name)

    @property
    def origin(self) -> dict[str, str]:
        """What a run records. A folder's path would mean nothing on another machine."""
        return {"repository": self.name, "revision": self.revision} if self.revision else {}

    def file(self, name: str) -> Path | None:
        """The file, downloaded if need be; ``None`` if the repository has no such file."""
        if self.revision is None:
            return path if (path := Path(self.name, name)).is_file() else None
        from huggingface_hub import errors, hf_hub_download, is_offline_mode, try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, name, revision=self.revision)
        if cached is not None:  # The cache also remembers which files do not exist.
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            if is_offline_mode():  # The user vouches that the snapshot is whole.
                return None
            raise OSError(
                f"the hub did not say whether it has {name}, which may say how to prepare images. "
                "Try again later. If all its files are in the cache, set HF_HUB_OFFLINE=1."
            ) from error

    @property
    def folder(self) -> Path:
        """Where the files that have been fetched so far lie."""
        if (path := self.file("config.json")) is None:
            raise OSError("it has no config.json")
        return path.parent

    def has_weights(self) -> bool:
        """Whether its weights, with every shard, lie in :attr:`folder`. They are fetched."""
        if (path := next(filter(None, map(self.file, self._cached_first())), None)) is None:
            return False
        shards = json.loads(path.read_bytes())["weight_map"] if path.suffix == ".json" else {}
        return all(map(self.file, set(shards.values())))

    def _cached_first(self) -> list[str]:
        return sorted(_WEIGHT_FILES, key=lambda name: not (self.folder / name).exists())

    def has_tokenizer(self) -> bool:
        """Whether it has one that needs no further library. It is fetched."""
        return all(map(self.file, ("tokenizer.json", "tokenizer_config.json")))

    def config(self) -> dict[str, Any]:
        """The content of ``config.json``."""
        return json.loads((self.folder / "config.json").read_bytes())


def _require_access(name: str, revision: str) -> None:
    """One quick try: left to itself, the hub's client keeps retrying a dead network."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), timeout=10)
    except errors.GatedRepoError as error:
        raise PermissionError(
            f"it is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise OSError(f"it has no branch, tag or commit '{revision}'") from error
    except errors.RepositoryNotFoundError as error:
        raise OSError(
            "the hub has no such repository, or it is private and needs `hf auth login`"
        ) from error
    except Exception as error:  # Its type depends on the client's HTTP library.
        raise OSError(f"it is not cached, and the hub did not provide it: {error}") from error
