from typing import Any

from tests.frontend.graphs import Graph


class MlGraph(Graph):
    def ml(self, op: str, *operands: Any, **attributes: Any) -> Any:
        results = 2 if op.endswith("Classifier") else 1
        return self(op, *operands, results=results, domain="ai.onnx.ml", **attributes)

    def model(self):
        model = super().model()
        newest = any(x.op_type == "TreeEnsemble" for x in self.nodes)
        model.opset_import[-1].version = 5 if newest else 4
        # These types were inferred for version 1, which lacks some of the attributes.
        del model.graph.value_info[:]
        for output in model.graph.output:
            output.ClearField("type")
        return model
