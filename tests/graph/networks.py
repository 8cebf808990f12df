"""Small seeded networks of any height and width, for the passes that rewrite convolutions."""

import numpy as np
import onnx
import onnx_ir as ir

from boxforge.graph.edit import append, tidy
from boxforge.graph.int8.pairs import through_integers
from boxforge.runtime.backends.onnxruntime import open_session


class Network:
    def __init__(self, seed, channels=4):
        self.random, self.channels = np.random.default_rng(seed), channels
        self.input = ir.val("x", ir.DataType.FLOAT, ["batch", channels, "height", "width"])
        self.graph = ir.Graph([self.input], [], nodes=[], opset_imports={"": 19}, name="g")

    def op(self, operator, *inputs, **attributes):
        return append(self.graph, operator, *inputs, **attributes)

    def conv(self, source, inputs, outputs, side=1, bias=True, int8=False, **attributes):
        weights = np.float32(self.random.normal(0, 0.3, (outputs, inputs, side, side)))
        biases = [np.float32(self.random.normal(size=outputs))] if bias else []
        result = self.op("Conv", source, weights, *biases, pads=[side // 2] * 4, **attributes)
        if int8:
            node, scales = result.producer(), np.float32(self.random.uniform(0.01, 0.1, outputs))
            grids = (np.float32(0.05), np.int8(0)), (scales, np.zeros(outputs, np.int8), 0)
            for index, grid in enumerate(grids):
                rounded = through_integers(self.graph, node.inputs[index], *grid)
                node.replace_input_with(index, rounded)
        return result

    def finish(self, *results):
        for result in results:
            self.graph.outputs.append(output := self.op("Neg", result))
            output.dtype, output.shape = ir.DataType.FLOAT, ir.Shape([None] * 4)
        self.graph.sort()
        tidy(model := ir.Model(self.graph, ir_version=9))
        return model

    def rewritten(self, rewrite, *results):
        """The operators that `rewrite` leaves, once ONNX Runtime finds the results unchanged."""
        model = self.finish(*results)
        sides = self.random.integers(1, 5, 2) * 6
        feeds = {"x": np.float32(self.random.normal(size=(2, self.channels, *sides)))}
        expected = open_session(model, simulate=True, threads=1).run(None, feeds)
        rewrite(model)
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
        found = open_session(model, simulate=True, threads=1).run(None, feeds)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
        return [node.op_type for node in model.graph]
