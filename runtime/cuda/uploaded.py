"""A weight that lives on a device by itself, for several programs to read."""

from stepwell.runtime.cuda.device import Memory, open_device
from stepwell.runtime.cuda.driver import call
from stepwell.runtime.cuda.resident import upload
from stepwell.runtime.cuda.streams import stream_handle
from stepwell.runtime.memory import Array


class Uploaded(Memory):
    """A copy of `array`, which is complete by the time that any stream reads it."""

    def __init__(self, array: Array, ordinal: int) -> None:
        device, stream = open_device(ordinal), stream_handle(None)
        self.nbytes = array.nbytes
        with device.current():
            super().__init__(device, array.nbytes, "the weights")
            upload(self.address, array, stream)
            call("cuStreamSynchronize", stream)
