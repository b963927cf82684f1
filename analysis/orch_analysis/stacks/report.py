"""One view of sampled stacks, as tables, a flame graph or another viewer's file."""

from collections import Counter
from dataclasses import dataclass

from msgspec import Struct

from orch_analysis.errors import InputError
from orch_analysis.stacks import export
from orch_analysis.stacks.code import UserCode
from orch_analysis.stacks.flame import flame_svg
from orch_analysis.stacks.leaves import LeafCounter, LeafTable
from orch_analysis.stacks.model import ROLES, Frame, Role, Weights
from orch_analysis.stacks.profiles import Profile, pooled
from orch_analysis.stacks.tree import call_tree

LOADERS = Frame("loader workers", "")


class StackReport(Struct, kw_only=True):
    schema_version: int = 1
    tables: list[LeafTable]
    warnings: list[str]


@dataclass(frozen=True)
class Stacks:
    """Sampled Python stacks, and perhaps those of peers to compare them with."""

    _profiles: list[Profile]
    _warnings: list[str]
    _peers: list[Profile]

    def against_peers(self, rank: int) -> "Stacks":
        """One rank against all the others. A process whose rank is not known goes by its pid."""
        chosen = [p for p in self._profiles if _number(p) == rank]
        peers = [p for p in self._profiles if _number(p) != rank]
        if not chosen:
            raise InputError(f"No samples of rank or process {rank}. {_choices(self._profiles)}")
        if not peers:
            raise InputError(f"{_title(chosen)} has no peers here. Include other ranks.")
        return Stacks(chosen, self._warnings, peers)

    def report(
        self,
        *,
        library: str | None = None,
        by_caller: bool = False,
        per_rank: bool = False,
        rows: int | None = 10,
    ) -> StackReport:
        """Leaf frames by share of samples, with loader workers in tables of their own."""
        if rows is not None and rows < 1:
            raise InputError(f"The number of rows must be at least 1, not {rows}.")
        everyone = self._profiles + self._peers
        code = UserCode({stack for role in ROLES for stack in pooled(everyone, role)})
        counter = LeafCounter(code, everyone[0].unit, library, by_caller)
        tables = []
        attributed = False
        for group in [[p] for p in self._profiles] if per_rank else [self._profiles]:
            for role in ROLES:
                if leaves := counter.rows(pooled(group, role), pooled(self._peers, role)):
                    attributed |= any(leaf.attributed_to for leaf in leaves)
                    tables.append(
                        LeafTable(
                            name=_title(group),
                            rank=group[0].rank if len(group) == 1 else None,
                            role=role,
                            leaf_count=len(leaves),
                            leaves=leaves[:rows],
                        )
                    )
        unmatched = [f"No frame is in a package or folder named {library!r}."]
        warnings = self._warnings + (unmatched if library is not None and not attributed else [])
        return StackReport(tables=tables, warnings=warnings)

    def flame_graph(self) -> str:
        """An SVG document."""
        tree = call_tree(_with_loaders(self._profiles), _with_loaders(self._peers))
        return flame_svg(tree, _title(self._profiles) + (" against peers" if self._peers else ""))

    def collapsed(self) -> str:
        return export.collapsed(_with_loaders(self._profiles), self._profiles[0].unit)

    def speedscope(self) -> str:
        named = [
            (role_title(profile.name, role), weights)
            for profile in self._profiles + self._peers
            for role, weights in profile.roles.items()
            if weights
        ]
        return export.speedscope(named, self._profiles[0].unit)


def select_ranks(profiles: list[Profile], wanted: list[range] | None) -> list[Profile]:
    if wanted is None:
        return profiles
    numbered = [(number, p) for p in profiles if (number := _number(p)) is not None]
    for some in wanted:
        if not any(number in some for number, _ in numbered):
            raise InputError(f"No samples of rank or process {some.start}. {_choices(profiles)}")
    return [profile for number, profile in numbered if any(number in some for some in wanted)]


def role_title(name: str, role: Role) -> str:
    return f"{name}, loader workers" if role == "loader" else name


def _number(profile: Profile) -> int | None:
    return profile.pid if profile.rank is None else profile.rank


def _choices(profiles: list[Profile]) -> str:
    numbers = sorted({number for p in profiles if (number := _number(p)) is not None})
    if not numbers:
        return "Put each file's rank in its name, as in rank-3.txt."
    return f"Choose from {', '.join(map(str, numbers[:20]))}{'...' if numbers[20:] else '.'}"


def _title(profiles: list[Profile]) -> str:
    if len(profiles) == 1:
        return profiles[0].name
    ranks = {profile.rank for profile in profiles}
    kind = "ranks" if None not in ranks and len(ranks) == len(profiles) else "processes"
    return f"{len(profiles)} {kind}"


def _with_loaders(profiles: list[Profile]) -> Weights:
    loaders = pooled(profiles, "loader")
    return pooled(profiles, "rank") + Counter({(LOADERS, *s): n for s, n in loaders.items()})
