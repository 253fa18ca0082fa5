"""torch's DeviceMesh: its cost on the host must not grow with the job's size."""

from typing import Any

from torch.distributed import distributed_c10d as c10d

from dryfit._torch import Front

_MANY_RANKS = 256


class _RankMap(tuple[int, ...]):
    """Every mesh lists all the job's ranks, and DTensor compares two meshes in most operations."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other or tuple.__eq__(self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def share_rank_maps(front: Front, module: Any) -> None:
    known: dict[tuple[int, ...], _RankMap] = {}

    def initialise(original: Any, mesh: Any, /, *args: Any, **kwargs: Any) -> None:
        original(mesh, *args, **kwargs)
        ranks = getattr(mesh, "_flatten_rank_map", ())
        if len(ranks) >= _MANY_RANKS:
            mesh._flatten_rank_map = known.get(ranks) or known.setdefault(ranks, _RankMap(ranks))

    if front.gpu.job.world_size >= _MANY_RANKS:
        front.patches.wrap(module.DeviceMesh, "__init__", initialise)


def skip_the_groups_of_others(front: Front, new_group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each rank asks for every group of the mesh. One that it is not in only uses up a name."""
    ranks = kwargs.get("ranks")
    if ranks is None or front.gpu.job.rank in ranks or kwargs.get("use_local_synchronization"):
        return new_group(*args, **kwargs)
    c10d._process_group_name(ranks, use_hashed_name=False)
    return c10d.GroupMember.NON_GROUP_MEMBER
