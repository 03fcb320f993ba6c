"""The workflow and the worker's code in one process, with real images and results and a fake clock."""

import itertools
from copy import copy, deepcopy
from dataclasses import replace
from datetime import datetime, timedelta
from unittest.mock import patch

from pydicom import dcmread, uid

from dicom_ai.analyser import Analyser
from dicom_ai.inference.writer import build_score_row
from dicom_ai.mammogram.find import group_datasets
from dicom_ai.mammogram.headers.parsing import read_header
from dicom_ai.mammogram.views import Side
from dicom_ai.models.bundle import Bundle
from dicom_ai.models.method import Method
from dicom_ai.models.prediction import Box, ImagePrediction, Prediction, Score
from scp import disk
from scp.database.schema import ACTIVE_STAGES
from scp.network.store_handler import parse_received_object
from scp.settings import Destination
from scp.workers.delivery import DeliveryWorker
from scp.workers.process import JobRunner
from tests.mammogram.images import UPRIGHT_ORIENTATIONS, make_four_views
from tests.scp.workflow.driver import WorkflowDriver

SCORE_COLUMNS = ("patient_id", "accession_number", "status", "method", "left_malignant", "right_malignant")
_seeds = itertools.count(1000)


class PixelModel:
    """A fake model whose score for a breast is a hash of that breast's views and pixel digests."""

    arithmetic = "none"

    def predict(self, exam):
        def compute_score(side):
            view_digests = sorted((image.view, image.digest) for image in exam.images if image.view.side is side)
            return sum(int(digest[:6], 16) * (2 if "CC" in view else 3) for view, digest in view_digests) % 9973 / 9973

        breasts = {
            side: Score(malignant=compute_score(side))
            for side in Side
            if any(image.view.side is side for image in exam.images)
        }
        images = tuple(ImagePrediction(image, Box(0, 1, 0, 1)) for image in exam.images)
        return Prediction(exam, breasts, Method.FOUR_VIEW if exam.complete else Method.ONE_IMAGE, images)


def load_pixel_model(settings, device="cpu"):
    with patch.object(Bundle, "load", return_value=PixelModel()):
        return Analyser(settings.model, reading=settings), 0


def create_exam(acquired_at=datetime(2024, 1, 15, 9), **attributes):
    """Return four views of a new patient, acquired one minute apart from `acquired_at`."""
    seed = next(_seeds)
    identity = {"PatientID": f"ID{seed}", "PatientName": f"Phantom^{seed}", "AccessionNumber": f"A{seed}"}
    study = {"StudyInstanceUID": uid.generate_uid(), "StudyDate": f"{acquired_at:%Y%m%d}"}
    images = make_four_views(seed, **identity | study | attributes)
    for minute, image in enumerate(images):
        image.SeriesInstanceUID = uid.generate_uid()
        image.AcquisitionDate, image.AcquisitionTime = (
            f"{acquired_at + timedelta(minutes=minute):%Y%m%d %H%M%S}".split()
        )
    return images


def retake_exam(images, acquired_at):
    """Return four views with new pixels in the same study as `images`."""
    keywords = ("PatientID", "PatientName", "AccessionNumber", "StudyInstanceUID", "StudyDate")
    return create_exam(acquired_at, **{keyword: images[0].get(keyword) for keyword in keywords})


def copy_images(images, new_uids=True, **attributes):
    copies = deepcopy(list(images))
    for image in copies:
        image.update(attributes)
        if new_uids:
            image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
    return copies


def swap_sides(images):
    copies = copy_images(images)
    for image in copies:
        image.ImageLaterality = "R" if image.ImageLaterality == "L" else "L"
        image.PatientOrientation = UPRIGHT_ORIENTATIONS[f"{image.ImageLaterality}-{image.ViewPosition}"]
    return copies


def select_scores(row):
    return {column: row[column] for column in SCORE_COLUMNS}


def score_offline(images, analyser):
    """Return the scores that the command `score` computes for `images`."""
    (study,) = group_datasets(images)
    return select_scores(build_score_row(analyser.analyse(study)))


class LocalNode(WorkflowDriver):
    def __init__(self, data_dir, model, **overrides):
        self.archive, self.model = data_dir.parent / "archive", model
        data_dir.mkdir(exist_ok=True)
        super().__init__(data_dir, **overrides)

    def restart_node(self, models=None, **overrides):
        destinations = [Destination(name="pacs", folder=self.archive, kinds=["report"], rejection_notes=True)]
        super().restart_node(
            models, **{"destinations": destinations, "model": str(self.model), "limits": {}} | overrides
        )
        self.analyser, _ = load_pixel_model(self.state.settings)

    def _copy_analyser(self, name):
        analyser = copy(self.analyser)
        analyser.model_ref = replace(analyser.model_ref, name=name)
        return analyser

    def send_images(self, images, sender="SCANNER"):
        for image in images:
            path = self.database.spool / disk.generate_spool_name()
            image.file_meta.SendingApplicationEntityTitle = sender
            image.save_as(path, enforce_file_format=True)
            arrival = parse_received_object(path, read_header(path), sender, self.state.settings)
            self.clock.now += 0.01
            if not self.inbox.record_object(replace(arrival, checksum=disk.compute_checksum(path))):
                path.unlink()

    def iter_steps(self):
        """Process all due work, and yield between transactions, wherever a crash could occur."""
        while job := self.claim_job():
            yield
            runner = JobRunner(job, {name: self._copy_analyser(name) for name in self.models}, self.state.settings)
            for task in self.queue.plan_tasks(job, runner.inspect_study()):
                yield
                self.queue.hold_result(job, task, runner.run_task(task))
        yield
        self.queue.end_quiet_periods()
        for destination in self.state.settings.effective_destinations:
            while DeliveryWorker(self.outbox, destination, "DICOM_AI", self.database.spool).run_once():
                yield

    def run_until_idle(self):
        """Advance the clock and process work until no study is active."""
        for _ in range(10):
            if not any(map(self.records.count_by_stage().get, ACTIVE_STAGES)) and self.state.is_idle():
                return
            self.advance_clock(300)
            list(self.iter_steps())
        raise AssertionError(self.records.list_studies())

    def process_images(self, images, **options):
        self.send_images(images, **options)
        self.run_until_idle()
        return self.get_study(images)

    def get_study(self, images):
        (study,) = self.records.find_studies(images[0].StudyInstanceUID)
        return study

    def list_versions(self, images):
        return [
            (analysis.version, analysis.outcome, analysis.validity)
            for analysis in self.records.list_analyses(self.get_study(images).id)
        ]

    def read_delivered(self, images, modality="SR"):
        """Return the delivered objects of this `modality` for the study of `images`, oldest first."""
        results = map(dcmread, (self.archive / images[0].StudyInstanceUID).glob("*.dcm"))
        matches = [result for result in results if result.Modality == modality]
        return sorted(matches, key=lambda result: (result.ContentDate, result.ContentTime))
