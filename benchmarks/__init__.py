"""boxforge beside its peers."""

import os

import boxforge  # noqa: F401 (it turns off ONNX Runtime's telemetry)


def keep_peers_offline():
    """None may report home or install anything. Not on import: the tests read `CI` too."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    os.environ.update(CI="true", NNCF_CI="1", YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
