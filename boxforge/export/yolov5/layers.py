"""Stand-ins for the layers of the classic YOLOv5 and YOLOv3 repositories.

Unpickling fills in each one's children, so only the wiring is stated here. The attribute names are
those that the checkpoints use.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from boxforge.export.layer_list import Detect, Model

Child = Callable[[Tensor], Tensor]


class Layer(nn.Module):
    cv1: Child
    cv2: Child
    cv3: Child
    cv4: Child
    conv: Child
    bn: Child
    act: Child


class Conv(Layer):
    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        if hasattr(self, "bn"):  # absent once the model has been fused
            x = self.bn(x)
        return self.act(x)


class Bottleneck(Layer):
    add: bool

    def forward(self, x: Tensor) -> Tensor:
        branch = self.cv2(self.cv1(x))
        return x + branch if self.add else branch


class BottleneckCSP(Layer):
    m: Child

    def forward(self, x: Tensor) -> Tensor:
        both = torch.cat([self.cv3(self.m(self.cv1(x))), self.cv2(x)], dim=1)
        return self.cv4(self.act(self.bn(both)))


class C3(Layer):
    m: Child

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], dim=1))


class SPP(Layer):
    m: nn.ModuleList

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv2(torch.cat([x, *(pool(x) for pool in self.m)], dim=1))


class SPPF(Layer):
    m: Child

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.cv1(x)]
        for _ in range(3):
            pyramid.append(self.m(pyramid[-1]))
        return self.cv2(torch.cat(pyramid, dim=1))


class Focus(Layer):
    def forward(self, x: Tensor) -> Tensor:
        phases = [x[:, :, row::2, column::2] for column in (0, 1) for row in (0, 1)]
        return self.conv(torch.cat(phases, dim=1))


class GhostConv(Layer):
    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return torch.cat([x, self.cv2(x)], dim=1)


class GhostBottleneck(Layer):
    shortcut: Child

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x) + self.shortcut(x)


class Concat(nn.Module):
    d: int

    def forward(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=self.d)


_BY_NAME: dict[str, type] = {
    **dict.fromkeys(["Conv", "DWConv"], Conv),
    **dict.fromkeys(["Bottleneck", "CrossConv"], Bottleneck),
    **dict.fromkeys(["C3", "C3x", "C3SPP", "C3Ghost"], C3),
    **dict.fromkeys(["Model", "DetectionModel"], Model),
    **{
        layer.__name__: layer
        for layer in (BottleneckCSP, SPP, SPPF, Focus, GhostConv, GhostBottleneck, Concat, Detect)
    },
}


def find_layer(pickled_name: str) -> type | None:
    module, _, name = pickled_name.rpartition(".")
    known = module in ("models.common", "models.experimental", "models.yolo")
    return _BY_NAME.get(name) if known else None
