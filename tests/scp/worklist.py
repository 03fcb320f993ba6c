"""A mock worklist, built on hl7apy's MLLP server and parser, which share no code with the sender under test."""

import threading

from hl7apy.mllp import AbstractHandler, MLLPServer
from hl7apy.parser import parse_message

from scp.settings import Destination
from tests.peers import find_free_port


class Worklist:
    """An HL7 receiver that can be stopped and restarted. It sends `acknowledgement`, where {id} is the control id."""

    def __init__(self, ssl_context=None):
        self.port = find_free_port()
        self.raw_messages = []
        self.acknowledgement = "MSA|AA|{id}"
        self._ssl_context = ssl_context

    def __enter__(self):
        worklist = self

        class Handler(AbstractHandler):
            def reply(self):
                worklist.raw_messages.append(self.incoming_message)
                control_id = parse_message(self.incoming_message).msh.msh_10.value
                header = "MSH|^~\\&|RIS||DICOM_AI||20200101||ACK^R01^ACK|1|P|2.5.1"
                return (
                    worklist.acknowledgement
                    and f"\x0b{header}\r{worklist.acknowledgement.format(id=control_id)}\r\x1c\r"
                )

        self._server = MLLPServer("127.0.0.1", self.port, {"ORU^R01^ORU_R01": (Handler,)})
        if self._ssl_context:
            self._server.socket = self._ssl_context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def to_destination(self, **overrides):
        address = {"host": "127.0.0.1", "port": self.port, "receiving_application": "RIS"}
        return Destination(name="worklist", hl7=address, **overrides)

    @property
    def results(self):
        return [ReceivedMessage(text) for text in self.raw_messages]


class ReceivedMessage:
    """A message that has passed hl7apy's validation against the ORU_R01 structure of 2.5.1."""

    def __init__(self, text):
        message = parse_message(text)
        message.validate()
        result = message.oru_r01_patient_result
        order = result.oru_r01_order_observation
        self.msh, self.pid, self.obr = message.msh, result.oru_r01_patient.pid, order.obr
        self.notes = " ".join(note.nte_3.value for note in order.nte)
        self.obx = {group.obx.obx_3.ce_1.value: group.obx for group in order.oru_r01_observation}
        self.verdict = self.obx["verdict"].obx_5.value.partition("^")[0]
        self.numeric_values = {
            name: (obx.obx_5.value if obx.obx_5 else "", obx.obx_11.value)
            for name, obx in self.obx.items()
            if obx.obx_2.value == "NM"
        }
