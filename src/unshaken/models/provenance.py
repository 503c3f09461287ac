"""Track which images a model has trained on, so evaluation can detect test-set leakage."""

import base64
from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from unshaken import findings
from unshaken.data import Images
from unshaken.findings import Finding
from unshaken.settings import Settings

ATTRIBUTE = "unshaken_provenance"
MOST_FINGERPRINT_BYTES = 90 * 10**6  # a safetensors header holds 100 MB


class Provenance(Settings):
    """This records the images that a model has seen, and its training findings."""

    fingerprints: str = ""
    """Each image that trained the model or chose its checkpoint has an 8-byte hash, in base 64."""
    digests: tuple[str, ...] = ()
    """These hash whole splits whose individual images are not known."""
    findings: tuple[str, ...] = ()
    finding_codes: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Read a model's provenance. A wrapper inherits that of the trained models inside it."""
        if ATTRIBUTE in vars(model):
            return cls(**vars(model)[ATTRIBUTE])
        return cls.joined(map(cls.of, model.children()))

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        known = [part for part in parts if any(value for _, value in part)]
        if len(known) < 2:
            return known[0] if known else cls()
        digests = sorted({digest for part in known for digest in part.digests})
        whole = cls(digests=digests).having_seen(*(part.seen for part in known))
        return whole.with_findings(dict.fromkeys(f for part in known for f in part.found))

    @property
    def seen(self) -> Tensor:
        values = np.frombuffer(base64.b64decode(self.fingerprints), "<i8")
        return torch.from_numpy(values.astype(np.int64))

    @property
    def found(self) -> list[Finding]:
        return findings.from_stored(dict(self))

    @property
    def fits_in_a_header(self) -> bool:
        return len(self.fingerprints) <= MOST_FINGERPRINT_BYTES

    def having_seen(self, *fingerprints: Tensor) -> Self:
        every = torch.cat([self.seen, *(each.flatten() for each in fingerprints)]).unique()
        return self.but(fingerprints=base64.b64encode(every.numpy().astype("<i8").data).decode())

    def with_findings(self, found: Iterable[Finding]) -> Self:
        return self.but(**findings.to_stored(found))

    def count_seen(self, chosen: Images, whole: Images) -> int:
        """Count the images in `chosen`, a subset of `whole`, that the model has seen."""
        if self.digests and whole.digest() in self.digests:
            return len(chosen)
        if not self.fingerprints:
            return 0
        return int(torch.isin(chosen.fingerprints(), self.seen).any(1).sum())

    def attach(self, model: nn.Module) -> nn.Module:
        """Store this on the model as plain values, so it unpickles without this package."""
        vars(model)[ATTRIBUTE] = self.model_dump()
        return model
