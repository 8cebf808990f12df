"""Every operator that has a kernel."""

from boxforge.kernels.nms import LogitNms, Nms
from boxforge.kernels.operator import Operator
from boxforge.kernels.proposals import Proposals
from boxforge.kernels.roi import RoiAlign, RoiPool, Warp

_KINDS: tuple[type[Operator], ...] = (Nms, LogitNms, Proposals, RoiAlign, RoiPool, Warp)
KERNELS = {kind.name: kind for kind in _KINDS}
REGION_OPERATORS = frozenset(kind.name for kind in (RoiAlign, RoiPool, Warp))
