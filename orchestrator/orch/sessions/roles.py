"""Names the roles of a run's processes, and says which role leads."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from orch_analysis.ledger.limits import WARM_UP_STEPS
from orch_analysis.schema.roles import Does, JobRole, Part
from orch_workers.discovery import RankProcess


def leading_group(members: list[RankProcess]) -> str | None:
    """Return the process group whose ranks keep their numbers: the trainers', or the largest."""
    placed = [one for one in members if one.rank is not None]
    best = min(
        placed,
        key=lambda one: (one.does in ("infers", "other"), -(one.world_size or 0), one.group or ""),
        default=None,
    )
    return best.group if best else None


def parts_of(ranks: Mapping[int, RankProcess]) -> dict[int, Part]:
    """Return each rank's part. A rank that may only be starting up counts as a trainer."""
    steps = max((one.step for one in ranks.values() if one.does == "updates"), default=0)
    has_trainer = any(one.does in ("updates", "may_update") for one in ranks.values())
    lead_group = leading_group(list(ranks.values()))
    groups = sorted(
        {one.group or "" for one in ranks.values() if one.rank is not None} - {lead_group or ""}
    )

    is_any_known = any(one.does for one in ranks.values())

    def trains(one: RankProcess) -> bool:
        is_peer = one.rank is not None and one.group == lead_group
        if one.does is None:
            return is_peer or not is_any_known
        if one.does == "may_update":
            return steps <= WARM_UP_STEPS
        return one.does == "updates" or (has_trainer and is_peer and not steps)

    def name(one: RankProcess) -> str:
        if one.role or not trains(one):
            return one.role or one.task or _plain_name(one.does, has_trainer=has_trainer)
        is_other_group = one.rank is not None and one.group != lead_group
        return f"trainer {groups.index(one.group or '') + 2}" if is_other_group else "trainer"

    parts = {
        rank: Part(role=name(one), trains=trains(one), has_model=one.does not in ("other", None))
        for rank, one in ranks.items()
    }
    sizes = Counter(part.role for part in parts.values())
    first = max(
        parts,
        key=lambda r: (
            parts[r].trains,
            "train" in parts[r].role.lower(),
            parts[r].has_model,
            ranks[r].rank is not None,
            sizes[parts[r].role],
        ),
    )
    for part in parts.values():
        part.leads = part.role == parts[first].role
        part.serves = not parts[first].trains
        part.trains = parts[first].trains if part.leads else part.trains
    return parts


def roles_of(parts: Mapping[int, Part]) -> list[JobRole]:
    members: dict[str, list[int]] = defaultdict(list)
    for rank, part in sorted(parts.items()):
        members[part.role].append(rank)
    return [JobRole(name=name, ranks=ranks) for name, ranks in members.items()]


def _plain_name(does: Does | None, *, has_trainer: bool) -> str:
    if does in ("other", None):
        return "helper"
    return "rollout" if has_trainer else "inference"
