"""Group distributionally robust optimisation (Sagawa, Koh, Hashimoto and Liang, 2020)."""

from typing import Any

from torch import Tensor

from pyvil.methods.base import Method
from pyvil.methods.penalties import DomainState, OwnRisk, domain_risks
from pyvil.methods.search import Around
from pyvil.models import Activations
from pyvil.settings import Settings, setting


class GroupDROSettings(Settings):
    groupdro_step: float = setting(0.01, "η: how fast weight moves to the hardest domain", ge=0)


class GroupDRO(OwnRisk, name="groupdro"):
    """Minimises ``Σ q_d·R_d``, after ``q_d ← q_d·exp(η·R_d)`` and normalising (Algorithm 1)."""

    settings: GroupDROSettings
    settings_type = GroupDROSettings
    search_space = {**Method.search_space, "groupdro_step": Around(10)}  # noqa: RUF012
    min_domains = 2

    def prepare(self) -> None:
        self.helpers["log_q"] = self.log_q = DomainState(self.task.domain_names)

    def risk(self, out: Activations, labels: Tensor, slices: list[Any]) -> Tensor:
        risks, log_q = domain_risks(out.logits, labels, slices), self.log_q.rows
        log_q.copy_((log_q + self.settings.groupdro_step * risks.detach()).log_softmax(0))
        return log_q.exp() @ risks
