"""A dashboard as the browser receives it, without a browser."""

import json
import re
import zlib


def received(board, part):
    return json.loads(zlib.decompress(getattr(board.channel, part)))


def content(board):
    """What widget.js draws, once the kernel has caught up with the slider."""
    if not (frame := received(board, "frame")):
        return None
    return frame["content"] or received(board, "predictions")["frames"].get(str(frame["notch"]))


def heading(drawn):
    return re.sub("<.*?>", " ", drawn["figure"]["layout"]["annotations"][0]["text"]) if drawn else ""


def bars(drawn, name):
    return sum(len(trace["x"]) for trace in drawn["figure"]["data"] if trace["name"] == name)


def status(board):
    texts = received(board, "texts")
    return texts.get("state", "") + texts.get("message", "")


def click(board, **message):
    board.channel._handle_custom_msg(message, [])


def record_frames(board):
    """A list that gains what is drawn, with each frame."""
    frames = []
    board.channel.observe(lambda _: frames.append(content(board)), "frame")
    return frames
