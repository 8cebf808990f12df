"""OpenCV 4's DNN module. OpenCV 5 no longer reads Darknet, so `make` keeps a 4 beside it."""

import pickle
import subprocess
import sys
from pathlib import Path

from tests.oracles import Found, corners
from tests.outside import missing

FOLDER = Path(sys.prefix) / "opencv4"

_PROGRAM = """
import pickle, sys
sys.path.insert(0, sys.argv[1])
import cv2, numpy as np
cfg, weights, frame, size, score, iou = pickle.load(sys.stdin.buffer)
# Its [yolo] layer zeroes scores below `thresh` and may run an NMS of its own.
cfg = cfg.replace(b"[yolo]", b"[yolo]\\nthresh=0\\nnms_threshold=0")
network = cv2.dnn.readNetFromDarknet(np.frombuffer(cfg, np.uint8), np.fromfile(weights, np.uint8))
network.enableWinograd(False)
network.setInput(cv2.dnn.blobFromImage(frame, 1 / 255, size[::-1], swapRB=True))
rows = np.vstack(network.forward(network.getUnconnectedOutLayersNames()))
which, classes = (rows[:, 5:] > score).nonzero()
boxes, scores = rows[which, :4] * (frame.shape[1::-1] * 2), rows[which, 5 + classes]
rectangles = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]])
kept = []
for class_id in set(classes):
    (members,) = (classes == class_id).nonzero()
    chosen = cv2.dnn.NMSBoxes(rectangles[members].tolist(), scores[members].tolist(), score, iou)
    kept += list(members[chosen])
pickle.dump((boxes[kept], scores[kept], classes[kept]), sys.stdout.buffer)
"""


def detect(cfg, weights, frame, size, score, iou):
    if not FOLDER.exists():
        missing(f"OpenCV 4 is not in {FOLDER}; `make test` puts it there")
    given = pickle.dumps((Path(cfg).read_bytes(), str(weights), frame, tuple(size), score, iou))
    answer = subprocess.check_output([sys.executable, "-c", _PROGRAM, FOLDER], input=given)
    boxes, scores, class_ids = pickle.loads(answer)
    return Found(corners(boxes), scores, class_ids)
