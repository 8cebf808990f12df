"""NMS, and the shortlist before it, in standard operators. The GPU form is kernels/nms.cu."""

from boxforge.kernels.nms import LogitNms

# bound: [batch, anchors, cells], no less than any score of that cell. Gives the cells that could
# pass in any picture. NaN passes, so that NMS reports it; so does cell 0, so that no tensor after
# this one is empty.
SHORTLIST = """(bound, score) => (cells) {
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

# Gives the outputs that `spec.output_layout` describes, best first. Equal scores go by class, then
# by row; when agnostic, by row alone. Unused slots hold zeros and class -1.
_SIGNATURE = """(boxes, {}, score, iou, max_detections, agnostic, best_class_only)
       => (count, kept_boxes, kept_scores, class_ids, status) {{"""

_START = """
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
    passes = Greater (eligible, score)
"""

# Each of the next two gives `kept`, a (picture, class, row) for each box kept in the whole batch;
# `all_boxes`, those boxes; and `box_total`, which is NaN unless every candidate's box is finite.
# A box that ends before it starts overlaps nothing, whereas ONNX's NMS would turn it round.
_SHARED_BOXES = """
    starts, ends = Split <axis = 2, num_outputs = 2> (boxes)
    later_ends = Max (starts, ends)
    rivals = Concat <axis = 2> (starts, later_ends)
    kept = NonMaxSuppression (rivals, eligible, slots, iou, score)
    kept_row = Gather <axis = 1> (kept, outer)
    all_boxes = GatherND (boxes, kept_row)

    row_passes = Greater (best, score)
    box_passes = Transpose <perm = [0, 2, 1]> (row_passes)
    box_residue = Sub (boxes, boxes)
    row_residue = ReduceSum (box_residue, axis2)
    passing_residue = Where (box_passes, row_residue, nothing)
    box_total = ReduceSum (passing_residue, inner)
"""

# ONNX's NMS shares its boxes among the classes, so each class goes in as a picture.
_OWN_BOXES = """
    axis3 = Constant <value_ints = [3]> ()
    four = Constant <value_ints = [4]> ()
    any = Constant <value_ints = [-1]> ()
    competing = If (across_classes) <
        then_branch = of_best () => (of_best) {
            label_column = Unsqueeze (label, axis3)
            label_corners = Expand (label_column, four)
            of_best = GatherElements <axis = 1> (boxes, label_corners)
        },
        else_branch = of_each () => (of_each) { of_each = Identity (boxes) }
    >
    groups = Shape <start = 1, end = 2> (eligible)
    rows = Shape <start = 2> (eligible)
    boxes_shape = Concat <axis = 0> (any, rows, four)
    scores_shape = Concat <axis = 0> (any, axis1, rows)
    listed_boxes = Reshape (competing, boxes_shape)
    listed_scores = Reshape (eligible, scores_shape)
    starts, ends = Split <axis = 2, num_outputs = 2> (listed_boxes)
    later_ends = Max (starts, ends)
    rivals = Concat <axis = 2> (starts, later_ends)
    listed = NonMaxSuppression (rivals, listed_scores, slots, iou, score)
    list_number, unused, list_row = Split <axis = 1, num_outputs = 3> (listed)
    list_picture = Div (list_number, groups)
    list_class = Mod (list_number, groups)
    kept = Concat <axis = 1> (list_picture, list_class, list_row)
    kept_row = Gather <axis = 1> (kept, outer)
    all_boxes = GatherND (competing, kept)

    box_residue = Sub (competing, competing)
    row_residue = ReduceSum <keepdims = 0> (box_residue, axis3)
    passing_residue = Where (passes, row_residue, nothing)
    box_total = ReduceSum (passing_residue, inner)
"""

_END = """
    kept_picture = Gather <axis = 1> (kept, zero)
    kept_class = Gather <axis = 1> (kept, one)
    all_scores = GatherND (eligible, kept)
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
    score_total = ReduceSum (scores, inner)
    score_residue = Sub (score_total, score_total)
    residue = Add (box_total, score_residue)
    broken = IsNaN (residue)
    not_finite = Cast <to = 6> (broken)
    passes_int = Cast <to = 6> (passes)
    candidates = ReduceSum (passes_int, inner)
    status_column = Concat <axis = 1> (not_finite, candidates)
    status = Squeeze (status_column, axis2)
}"""


def body(own_boxes: bool) -> str:
    suppression = _OWN_BOXES if own_boxes else _SHARED_BOXES
    return _SIGNATURE.format("scores") + _START + suppression + _END


def logit_body(operator: LogitNms) -> str:
    """Every score from the maps of logits, and then the same NMS."""
    levels = range(len(operator.anchors))
    maps, parts = (", ".join(f"{name}{n}" for n in levels) for name in ("map", "scores"))
    scores = "".join(_level_scores(operator, level) for level in levels)
    scores += f"scores = Concat <axis = 2> ({parts})"
    return _SIGNATURE.format(maps) + scores + _START + _SHARED_BOXES + _END


def _level_scores(operator: LogitNms, n: int) -> str:
    anchors, classes = int(operator.anchors[n]), operator.classes

    def factor(name: str, start: int, width: int) -> str:
        """The sigmoids of `width` channels for each anchor, as [batch, width, anchors * cells]."""
        return f"""
            {name}_start = Constant <value_ints = [{start}]> ()
            {name}_end = Constant <value_ints = [{start + anchors * width}]> ()
            {name}_axis = Constant <value_ints = [1]> ()
            {name}_by_anchor = Constant <value_ints = [0, {anchors}, {width}, -1]> ()
            {name}_by_row = Constant <value_ints = [0, {width}, -1]> ()
            {name}_half = Slice (map{n}, {name}_start, {name}_end, {name}_axis)
            {name}_logits = Cast <to = 1> ({name}_half)
            {name}_grouped = Reshape ({name}_logits, {name}_by_anchor)
            {name}_turned = Transpose <perm = [0, 2, 1, 3]> ({name}_grouped)
            {name}_rows = Reshape ({name}_turned, {name}_by_row)
            {name} = Sigmoid ({name}_rows)
        """

    if not operator.objectness:
        return factor(f"scores{n}", 0, classes)
    factors = factor(f"classes{n}", 0, classes) + factor(f"objects{n}", anchors * classes, 1)
    return f"{factors} scores{n} = Mul (classes{n}, objects{n})\n"
