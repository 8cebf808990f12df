from boxforge import Detector


def boxforge(model, batch, **options):
    detector = Detector(model, batch=batch, **options)

    def detect(frames, score):
        return [(f.boxes, f.scores, f.class_ids) for f in detector.batch(frames, score=score)]

    detect.running = f"{detector.backend} {detector.precision}"
    return detect
