from boxforge import Detector


def boxforge(model, batch, **options):
    detector = Detector(model, batch=batch, **options)

    def detect(frames, score):
        return [(f.boxes, f.scores, f.class_ids) for f in detector.batch(frames, score=score)]

    def warm_up(frames):
        """OpenVINO compiles each frequent shape in the background. It is timed after that."""
        for frame in frames * 10 if detector.backend == "openvino" and not detector.canvas else []:
            detector(frame)
            detector._backend.settle()

    detect.warm_up = warm_up
    detect.running = f"{detector.backend} {detector.precision}"
    return detect
