"""A cluster's recent steps as a picture."""

import numpy as np

HEIGHT, STEPS, STEP_WIDTH = 240, 100, 4
FLEET_HEIGHT = 168  # the rest shows the queue
LOAD, REQUESTED, READY, QUEUE = (203, 213, 225), (217, 119, 6), (37, 99, 235), (220, 38, 38)


def draw(history: np.ndarray) -> np.ndarray:
    """history [steps, 4]: load, requested and ready GPUs, and the queue -> uint8 [HEIGHT, STEPS * STEP_WIDTH, 3].

    The load is a grey area, requested and ready GPUs are an orange and a blue line, and the queue is red, below.
    """
    frame = np.full((HEIGHT, STEPS * STEP_WIDTH, 3), 255, np.uint8)
    columns = history.repeat(STEP_WIDTH, 0).T
    fleet, queue = frame[:FLEET_HEIGHT, : columns.shape[1]], frame[FLEET_HEIGHT + 8 :, : columns.shape[1]]
    load, requested, ready = columns[:3] * (FLEET_HEIGHT - 2) / max(1.0, columns[:3].max())
    heights = np.arange(FLEET_HEIGHT)[::-1, None]
    fleet[heights < load] = LOAD
    fleet[abs(heights - requested) < 1.5] = REQUESTED
    fleet[abs(heights - ready) < 1.5] = READY
    queue[np.arange(len(queue))[::-1, None] < columns[3] * len(queue) / max(1.0, columns[3].max())] = QUEUE
    return frame
