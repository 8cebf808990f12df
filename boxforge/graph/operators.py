"""Our two operators as ONNX local functions: the form that stock ONNX Runtime runs."""

import onnx.parser
import onnx_ir as ir

from boxforge.kernels import NMS

OPSET = 19
IR_VERSION = 9  # the first with opset 19, and so the one that most runtimes read
DOMAIN = "boxforge"
SHORTLIST = "Shortlist"

_HEADER = f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}]>'

# bound: [batch, anchors, cells], no less than any score of that cell. Gives the cells that could
# pass in any picture. NaN passes, so that NMS reports it; so does cell 0, so that no tensor after
# this one is empty.
_SHORTLIST = """(bound, score) => (cells) {
    zero = Constant <value_ints = [0]> ()
    leading = Constant <value_ints = [0, 1]> ()
    first = Constant <value = int32[1] {0}> ()

    fails = LessOrEqual (bound, score)
    fails_int = Cast <to = 6> (fails)
    fails_everywhere = ReduceMin <keepdims = 0> (fails_int, leading)
    dropped_int = ScatterElements (fails_everywhere, zero, first)
    dropped = Cast <to = 9> (dropped_int)
    passes = Not (dropped)
    found = NonZero (passes)
    cells = Squeeze (found, zero)
}"""

# boxes: [batch, rows, 4] as corners; scores: [batch, classes, rows]. Gives the outputs that
# `spec.output_layout` describes, best first. Equal scores go by class, then by row; when agnostic,
# by row alone. Unused slots hold zeros and class -1. The GPU form is kernels/nms.cu.
_NMS = """(boxes, scores, score, iou, max_detections, agnostic, best_class_only)
       => (count, kept_boxes, kept_scores, class_ids, status) {
    axis0 = Constant <value_ints = [0]> ()
    axis1 = Constant <value_ints = [1]> ()
    axis2 = Constant <value_ints = [2]> ()
    inner = Constant <value_ints = [1, 2]> ()
    outer = Constant <value_ints = [0, 2]> ()
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    no_class = Constant <value_int = -1> ()
    nothing = Constant <value_float = 0.0> ()
    never = Constant <value_float = -3e38> ()
    slots = Cast <to = 7> (max_detections)
    across_classes = Cast <to = 9> (agnostic)
    one_label = Cast <to = 9> (best_class_only)

    # The scores that compete.
    best = ReduceMax (scores, axis1)
    label = ArgMax <axis = 1> (scores)
    eligible = If (across_classes) <
        then_branch = merged () => (merged) { merged = Identity (best) },
        else_branch = apart () => (apart) {
            apart = If (one_label) <
                then_branch = single () => (single) {
                    shape = Shape (scores)
                    blank = Expand (never, shape)
                    single = ScatterElements <axis = 1> (blank, label, best)
                },
                else_branch = every () => (every) { every = Identity (scores) }
            >
        }
    >

    # One (picture, class, row) for each box kept, over the whole batch.
    kept = NonMaxSuppression (boxes, eligible, slots, iou, score)
    kept_picture = Gather <axis = 1> (kept, zero)
    kept_class = Gather <axis = 1> (kept, one)
    kept_row = Gather <axis = 1> (kept, outer)
    all_scores = GatherND (eligible, kept)
    all_boxes = GatherND (boxes, kept_row)
    row_label = Squeeze (label, axis1)
    kept_label = GatherND (row_label, kept_row)
    all_classes = Where (across_classes, kept_label, kept_class)

    # Each picture takes its best. What it lacks comes from padding in front of the list.
    batch_shape = Shape <end = 1> (scores)
    batch = Squeeze (batch_shape)
    pictures = Range (zero, batch, one)
    picture_column = Unsqueeze (pictures, axis1)
    own = Equal (picture_column, kept_picture)
    own_scores = Where (own, all_scores, never)
    front = Concat <axis = 0> (slots, axis0)
    ranking = Pad (own_scores, front, never, axis1)
    top, order = TopK (ranking, slots)
    padded_boxes = Pad (all_boxes, front, nothing, axis0)
    padded_classes = Pad (all_classes, front, no_class, axis0)
    kept_boxes = Gather (padded_boxes, order)
    classes = Gather (padded_classes, order)
    class_ids = Cast <to = 6> (classes)
    filled = GreaterOrEqual (order, slots)
    kept_scores = Where (filled, top, nothing)
    filled_int = Cast <to = 6> (filled)
    count = ReduceSum <keepdims = 0> (filled_int, axis1)

    # x - x is NaN unless x is finite.
    row_passes = Greater (best, score)
    box_passes = Transpose <perm = [0, 2, 1]> (row_passes)
    box_residue = Sub (boxes, boxes)
    row_residue = ReduceSum (box_residue, axis2)
    passing_residue = Where (box_passes, row_residue, nothing)
    box_total = ReduceSum (passing_residue, inner)
    score_total = ReduceSum (scores, inner)
    score_residue = Sub (score_total, score_total)
    residue = Add (box_total, score_residue)
    broken = IsNaN (residue)
    not_finite = Cast <to = 6> (broken)
    passes = Greater (eligible, score)
    passes_int = Cast <to = 6> (passes)
    candidates = ReduceSum (passes_int, inner)
    status_column = Concat <axis = 1> (not_finite, candidates)
    status = Squeeze (status_column, axis2)
}"""


def attach_functions(model: ir.Model) -> None:
    """Give `model` the body of each of our operators that it uses."""
    used = {node.op_type for node in model.graph if node.domain == DOMAIN}
    model.opset_imports[DOMAIN] = 1
    for name, body in {SHORTLIST: _SHORTLIST, NMS: _NMS}.items():
        if name in used:
            function = ir.serde.deserialize_function(
                onnx.parser.parse_function(f"{_HEADER} {name} {body}")
            )
            model.functions[function.identifier()] = function
