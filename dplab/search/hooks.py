"""DDP's communication hooks, as source text that works on every backend."""

from dplab.config.settings import POWERSGD_START

POWERSGD_HELPER = (
    '''
def register_powersgd(model, rank):
    """torch's own start, step 1,000, would send whole gradients until then."""
    state = PowerSGDState(None, rank, start_powerSGD_iter=%d)
    if torch.distributed.get_backend() == "nccl":
        return model.register_comm_hook(state, powerSGD_hook)
    thread = ThreadPoolExecutor(1)

    def in_turn(state, bucket):  # the hook waits inside its callbacks, which would use up gloo's two threads
        future = torch.futures.Future()
        thread.submit(lambda: powerSGD_hook(state, bucket).wait()).add_done_callback(future.set_result)
        return future.then(lambda done: done.value().result())

    return model.register_comm_hook(state, in_turn)
'''.strip()
    % POWERSGD_START
)


def compression_hook(dtype: str) -> str:
    """Under its own name, DDP refuses the bf16 hook without NCCL."""
    return f"lambda state, bucket: {dtype}_compress_hook(state, bucket)"
