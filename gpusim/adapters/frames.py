"""Draw a cluster's recent steps as a picture."""

import numpy as np

HEIGHT, STEPS, STEP_WIDTH = 240, 100, 4
FLEET_HEIGHT = 168  # The rest of the height shows the queue.
LOAD, REQUESTED, READY, QUEUE = (203, 213, 225), (217, 119, 6), (37, 99, 235), (220, 38, 38)


def draw(history: np.ndarray) -> np.ndarray:
    """Draw `history` [steps, 4] as a uint8 picture [HEIGHT, STEPS * STEP_WIDTH, 3].

    The columns are the load, the requested GPUs, the ready GPUs and the queue. The first three become a grey area, an
    orange line and a blue line. The queue is red, and lies below them.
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
