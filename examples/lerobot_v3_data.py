"""A small data set in LeRobot's v3 layout, with those of its parts that lerobot_v3.py reads.

A square moves to the right and away from the cameras. Its place is the robot's state.
"""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS, LENGTHS = 10, [14, 9, 17, 12, 11]
COLOUR, DEPTH = "observation.images.top", "observation.images.top_depth"
EPISODES_A_FILE = {COLOUR: 3, DEPTH: 2}
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
NEAR, FAR, SHIFT = 0.01, 10.0, 3.5


def frame_of(camera, column, distance):
    square = np.s_[32:64, int(column) : int(column) + 32]
    if camera == COLOUR:
        picture = np.full((96, 128, 3), 40, np.uint8)
        picture[square] = 220
        return av.VideoFrame.from_ndarray(picture, "rgb24")
    metres = np.full((96, 128), 4.0)
    metres[square] = distance
    codes = (
        4095 * np.log((metres + SHIFT) / (NEAR + SHIFT)) / np.log((FAR + SHIFT) / (NEAR + SHIFT))
    )
    frame = av.VideoFrame(128, 96, "gray12le")
    np.frombuffer(frame.planes[0], np.uint16).reshape(96, -1)[:, :128] = codes.round()
    return frame


def write_video(path, camera, states):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as file:
        if camera == COLOUR:
            stream = file.add_stream("libx264", FPS, {"g": "2"})
        else:
            options = {"g": "2", "x265-params": "lossless=1:log-level=none"}
            stream = file.add_stream("libx265", FPS, options, pix_fmt="gray12le")
        stream.height, stream.width = 96, 128
        for state in states:
            file.mux(stream.encode(frame_of(camera, *state)))
        file.mux(stream.encode())


def write_table(folder, rows):
    (folder / "chunk-000").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / "chunk-000/file-000.parquet")


def make_dataset(root):
    episodes, steps, files = [], [], {}
    for number, length in enumerate(LENGTHS):
        states = np.float32([(6 * number + 4 * n, 1 + number / 5 + n / 20) for n in range(length)])
        episode = {"episode_index": number, "length": length, "dataset_from_index": len(steps)}
        for n, state in enumerate(states):
            step = {"index": len(steps), "episode_index": number, "timestamp": np.float32(n / FPS)}
            steps.append(step | {"observation.state": state, "action": states[-1] - state})
        for camera, count in EPISODES_A_FILE.items():
            shown = files.setdefault((camera, number // count), [])
            place = {"chunk_index": 0, "file_index": number // count}
            place |= {
                "from_timestamp": len(shown) / FPS,
                "to_timestamp": (len(shown) + length) / FPS,
            }
            episode |= {f"videos/{camera}/{name}": value for name, value in place.items()}
            shown.extend(states)
        episodes.append(episode | {"dataset_to_index": len(steps)})
    for (camera, number), states in files.items():
        path = VIDEO_PATH.format(video_key=camera, chunk_index=0, file_index=number)
        write_video(root / path, camera, states)
    write_table(root / "data", steps)
    write_table(root / "meta/episodes", episodes)

    depth = {"is_depth_map": True, "video.depth_min": NEAR, "video.depth_max": FAR}
    depth |= {"video.shift": SHIFT, "video.use_log": True}
    features = {
        COLOUR: {"dtype": "video", "info": {"is_depth_map": False}},
        DEPTH: {"dtype": "video", "info": depth},
    }
    info = {"codebase_version": "v3.0", "fps": FPS, "video_path": VIDEO_PATH, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root
