"""The second stage of reading a study: selecting the exam's images from the candidates, regardless of file order.

A study can contain the same pixels several times, as plain duplicates or under conflicting *labels* (side, view and
patient). It can also contain several *acquisition sessions* (runs of exposures with no long gap), and a second session
may belong to another patient. A *tile* is one of several partial images that together cover a large breast.

An image is replaced only by one that can stand in for it (`_can_replace`), because a redundant image cannot hide a
cancer and a missing one can. The exception is a separate exam (`_is_separate_exam`), which is never mixed with another.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from itertools import chain, pairwise, permutations

from pydicom import Dataset

from dicom_ai.arrays import StoredPixelArray
from dicom_ai.mammogram.coverage import covers_same_tissue, is_marked_partial, is_partial_view
from dicom_ai.mammogram.exam import ExcludedObject
from dicom_ai.mammogram.header_scan import Candidate
from dicom_ai.mammogram.headers.attributes import (
    get_acquisition_date_and_time,
    get_age_years,
    get_datetime,
    get_items,
    get_term,
    get_text,
    get_timestamp,
    get_unit_name,
)
from dicom_ai.mammogram.headers.eligibility import has_implant, has_multiple_patients, is_synthetic
from dicom_ai.mammogram.image import Mammogram
from dicom_ai.mammogram.pixel_comparison import is_same_exposure
from dicom_ai.mammogram.pixels.decoding import hash_pixels, is_lossy
from dicom_ai.mammogram.views import View

type Preprocessor = Callable[[Candidate], Mammogram | ExcludedObject]

# Reasons for refusing an exam.
MULTIPLE_PATIENTS = "the study holds images of more than one patient"
IMPLANTS = "breast implants, which the model was not trained on"
SETS_OUT_OF_ORDER = (
    "the study holds two sets of views, and the one that was taken first was sent last, so either may be a correction"
)

# Reasons for excluding an object.
DUPLICATE = "duplicate of another image"
RELABELLED = "replaced by the same pixels under a newer label"
AMBIGUOUS_LABEL = "the same pixels are labelled as two views or sides, and nothing says which label is the newer"
OUTDATED_IDENTITY = "filed under an identity that has since been corrected"
EARLIER_SET = "replaced by a whole set of views that was taken later"
EARLIER_VIEW = "replaced by the same view from a later visit"
TRUE_2D_PREFERRED = "synthetic 2D image of a view that was also taken in 2D"

LATEST_SET_NOTE = "The study also holds views that were taken earlier. Check that the latest set is this patient's."
MULTIPLE_SESSIONS_NOTE = "The images were taken at different times. Check that all are this patient's."
AMBIGUOUS_SETS_NOTE = (
    "Every view is there more than once, and the headers do not say whether these are tiles or two sets. "
    "All were used: check that all are this patient's."
)

_VIEW_KEYWORDS = ("ImageLaterality", "Laterality", "ViewPosition", "ViewCodeSequence")
_PATIENT_KEYWORDS = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate")
_REFERENCE_KEYWORDS = ("SourceImageSequence", "SourceInstanceSequence", "ReferencedInstanceSequence")
_MIN_CORRECTION_DELAY = timedelta(minutes=1)  # the timestamps within one export differ by less, in arbitrary order
_MIN_SESSION_GAP = timedelta(minutes=5)  # long enough to position the next patient
_MIN_VISIT_GAP = timedelta(hours=4)  # a view that is repeated within one visit may be an additional tile
_MIN_ADULT_AGE_YEARS = 18


@dataclass(frozen=True, eq=False)
class ViewSelection:
    """The result of view selection."""

    selected: tuple[Candidate, ...]  # in exam order; includes unusable images, which the caller must exclude
    excluded: tuple[ExcludedObject, ...]
    header: Dataset | None = None  # see `Exam.header`
    refusal: str | None = None
    notes: tuple[str, ...] = ()


def select_views(
    candidates: Sequence[Candidate],
    other_objects: Sequence[ExcludedObject],
    pixel_arrays: Mapping[Candidate, StoredPixelArray],
    preprocess: Preprocessor | None = None,
) -> ViewSelection:
    """Return the selection of the exam's images.

    Args:
        candidates: The study's standard views.
        other_objects: The study's remaining objects.
        pixel_arrays: The stored pixels of the candidates that were decoded.
        preprocess: Returns a candidate's working image, or why it is unusable. It should cache its results, and is
            called only where images compete. It is None if only the headers were read.
    """
    candidates = _sort_candidates(candidates, pixel_arrays)
    pixel_arrays = {candidate: pixel_arrays[candidate] for candidate in candidates if candidate in pixel_arrays}
    dropped = _find_redundant_duplicates(candidates, pixel_arrays, preprocess)
    relabelled = [candidate for candidate, entry in dropped.items() if entry.superseded]
    current = [candidate for candidate in candidates if candidate not in relabelled]
    other_objects = _mark_outdated_identities(other_objects, relabelled, current)

    image_headers = [candidate.header for candidate in current]
    other_headers = [entry.header for entry in other_objects if not entry.superseded]
    if has_multiple_patients(image_headers, other_headers):
        excluded = (*other_objects, *(dropped[image] for image in relabelled))
        return ViewSelection(tuple(current), excluded, refusal=MULTIPLE_PATIENTS)
    refusal = IMPLANTS if any(map(has_implant, image_headers + other_headers)) else None

    # Corrupt and ambiguously labelled images still count as exposures, so that no other exam's image is used instead.
    exposures = [image for image in current if image not in dropped or dropped[image].reason != DUPLICATE]
    earlier_set = _find_earlier_set(exposures, preprocess)
    latest_set = [candidate for candidate in exposures if candidate not in earlier_set]
    if _is_received_out_of_order(earlier_set, latest_set):
        refusal = refusal or SETS_OUT_OF_ORDER
    dropped |= {image: image.to_excluded(EARLIER_SET, superseded=True) for image in earlier_set}
    if preprocess:
        dropped |= _find_replaced_images([image for image in latest_set if image not in dropped], preprocess)

    selected = tuple(candidate for candidate in candidates if candidate not in dropped)
    current_headers = [*(candidate.header for candidate in (*selected, *latest_set)), *other_headers]
    header = _select_identity_header(current_headers) or _select_withdrawn_identity_header(other_objects)
    notes = [LATEST_SET_NOTE] if earlier_set and not refusal else []
    notes += _get_session_notes(selected, [candidate for candidate in selected if candidate in pixel_arrays])
    notes += _get_patient_notes(header or Dataset())
    excluded = (*other_objects, *(dropped[candidate] for candidate in candidates if candidate in dropped))
    return ViewSelection(selected, excluded, header, refusal, tuple(notes))


def _sort_candidates(
    candidates: Sequence[Candidate], pixel_arrays: Mapping[Candidate, StoredPixelArray]
) -> list[Candidate]:
    """Return `candidates` by view, then by acquisition time, then whole views first, then by pixel digest.

    A model's random numbers may follow a view's first image, so neither file names nor UIDs may determine it, and an
    image without a time comes last. The UID orders only copies of the same pixels.
    """
    view_counts = Counter(candidate.view for candidate in candidates)

    def get_sort_key(image: Candidate) -> tuple[int, date, time, bool, str, str]:
        date_part, time_part = get_acquisition_date_and_time(image.header)
        needs_digest = view_counts[image.view] > 1 and image in pixel_arrays
        return (
            list(View).index(image.view),
            date_part or date.max,
            time_part or time.max,
            is_marked_partial(image.header),
            hash_pixels(pixel_arrays[image]) if needs_digest else "",
            image.instance_uid,
        )

    return sorted(candidates, key=get_sort_key)


# Replacement within one exam


def _find_replaced_images(candidates: Sequence[Candidate], preprocess: Preprocessor) -> dict[Candidate, ExcludedObject]:
    """Return the `candidates` for which another image of the same view is preferred and can stand in."""
    visits = _split_at_gaps(candidates, _MIN_VISIT_GAP)
    visit_indices = {image: index for index, visit in enumerate(visits) for image in visit}
    replaced = {}
    for view in View:
        images = [image for image in candidates if image.view is view]
        if len(images) < 2:
            continue
        # Several images of one kind in one visit may be tiles, of which a single image cannot show all.
        kinds = {image: (visit_indices[image], is_synthetic(image.header)) for image in images}
        counts = Counter(kinds.values())
        for image in images:
            visit_index, synthetic = kinds[image]
            later_images = [other for other in images if visit_indices[other] > visit_index]
            true_2d_images = [other for other in images if not is_synthetic(other.header)]
            if counts[kinds[image]] == 1 and any(_can_replace(other, image, preprocess) for other in later_images):
                replaced[image] = image.to_excluded(EARLIER_VIEW, superseded=True)
            elif synthetic and any(_can_replace(other, image, preprocess) for other in true_2d_images):
                replaced[image] = image.to_excluded(TRUE_2D_PREFERRED)
    return replaced


def _can_replace(image: Candidate, other: Candidate, preprocess: Preprocessor) -> bool:
    """Return whether `image` can replace `other`: it is usable, is synthetic only if `other` is, and shows as much."""
    working_image, other_working_image = preprocess(image), preprocess(other)
    if not isinstance(working_image, Mammogram) or is_synthetic(image.header) > is_synthetic(other.header):
        return False
    return not isinstance(other_working_image, Mammogram) or covers_same_tissue(working_image, other_working_image)


def _is_usable(image: Candidate, preprocess: Preprocessor | None) -> bool:
    return preprocess is None or isinstance(preprocess(image), Mammogram)


def _is_tile(image: Candidate, preprocess: Preprocessor | None) -> bool:
    outcome = preprocess(image) if preprocess else None
    return is_partial_view(outcome) if isinstance(outcome, Mammogram) else is_marked_partial(image.header)


# Patient identity


def _mark_outdated_identities(
    other_objects: Sequence[ExcludedObject], relabelled: Sequence[Candidate], current: Sequence[Candidate]
) -> list[ExcludedObject]:
    """Mark as superseded the `other_objects` whose patient id occurs in `relabelled` but not in `current`."""

    def get_patient_ids(candidates: Sequence[Candidate]) -> set[str]:
        return {get_text(candidate.header, "PatientID") for candidate in candidates}

    outdated_ids = get_patient_ids(relabelled) - get_patient_ids(current) - {""}
    return [
        replace(entry, reason=OUTDATED_IDENTITY, superseded=True)
        if get_text(entry.header, "PatientID") in outdated_ids and not entry.superseded
        else entry
        for entry in other_objects
    ]


def _select_identity_header(headers: Sequence[Dataset]) -> Dataset | None:
    """Return the first of `headers` with a patient id, or else the first non-empty one."""
    return min(filter(None, headers), key=lambda header: not get_text(header, "PatientID"), default=None)


def _select_withdrawn_identity_header(withdrawn: Sequence[ExcludedObject]) -> Dataset | None:
    """Return the header that identifies a study whose objects are all `withdrawn`, or None if their ids differ."""
    headers = [entry.header for entry in withdrawn]
    return None if has_multiple_patients((), headers) else _select_identity_header(headers)


def _get_patient_notes(header: Dataset) -> list[str]:
    """Return a note for each way in which the patient in `header` is outside the screening population."""
    notes = []
    if get_term(header, "PatientSex") in ("M", "MALE"):
        notes.append("The header says that the patient is male. The model is meant for the screening of women.")
    age = get_age_years(header)
    if age and age < _MIN_ADULT_AGE_YEARS:
        notes.append("The header says that the patient is a child. The model is meant for the screening of adults.")
    return notes


# Duplicates


def _find_redundant_duplicates(
    candidates: Sequence[Candidate], pixel_arrays: Mapping[Candidate, StoredPixelArray], preprocess: Preprocessor | None
) -> dict[Candidate, ExcludedObject]:
    """Return the candidates to exclude so that each exposure is used at most once, under its newest label.

    Duplicates with different patients all remain if neither is known to be newer. The exam is then refused.
    """
    redundant: dict[Candidate, ExcludedObject] = {}
    groups = [group for group in _group_duplicates(pixel_arrays) if len(group) > 1]
    pairs = [(new, old) for group in groups for new, old in permutations(group, 2) if _is_correction(new, old)]
    corrected = {old for new, old in pairs if _records_correction(new, old)}
    corrected |= find_plausible_corrections(pairs, {image: image.view for image in candidates})
    for group in groups:
        current = [image for image in group if image not in corrected] or group
        redundant |= {image: image.to_excluded(RELABELLED, superseded=True) for image in group if image not in current}
        if has_multiple_patients([image.header for image in current]):
            continue
        if len({image.view for image in current}) > 1:
            redundant |= {image: image.to_excluded(AMBIGUOUS_LABEL) for image in current}
        else:
            preferred = min(current, key=lambda image: (not _is_usable(image, preprocess), is_lossy(image.header)))
            redundant |= {image: image.to_excluded(DUPLICATE) for image in current if image is not preferred}
    return redundant


def _group_duplicates(pixel_arrays: Mapping[Candidate, StoredPixelArray]) -> list[list[Candidate]]:
    """Return the images grouped by exposure. UIDs are ignored, because some exports give every file the same one."""

    def is_duplicate(image: Candidate, other: Candidate) -> bool:
        lossy = is_lossy(image.header) or is_lossy(other.header)
        return is_same_exposure(pixel_arrays[image], pixel_arrays[other], lossy=lossy)

    groups: list[list[Candidate]] = []
    for candidate in pixel_arrays:
        matches = [group for group in groups if any(is_duplicate(member, candidate) for member in group)]
        groups = [group for group in groups if group not in matches]
        groups.append([*chain.from_iterable(matches), candidate])
    return groups


def _has_same_label(image: Candidate, other: Candidate) -> bool:
    return image.view is other.view and not has_multiple_patients([image.header, other.header])


def _is_correction(image: Candidate, other: Candidate) -> bool:
    """Return whether `image` has a different and newer label than `other`. The first criterion that differs decides."""
    if _has_same_label(image, other):
        return False
    if _records_correction(image, other) or _records_correction(other, image):
        return _records_correction(image, other)
    # A correction keeps the exposure's time. Otherwise one exposure's pixels were stored under the header of another,
    # and a later timestamp or arrival shows only which view was acquired or sent later.
    if image.view is not other.view and _has_different_acquisition_time(image, other):
        return False
    for prefix in ("InstanceCreation", "Content"):
        image_time, other_time = get_timestamp(image.header, prefix), get_timestamp(other.header, prefix)
        if image_time and other_time and abs(image_time - other_time) >= _MIN_CORRECTION_DELAY:
            return image_time > other_time
    return image.arrival_round > other.arrival_round


def find_plausible_corrections[Key](pairs: Collection[tuple[Key, Key]], views: Mapping[Key, View]) -> set[Key]:
    """Return the old images in `pairs` whose new copy is a plausible correction, even if no header records one.

    A correction of the side resolves a doubled view, swaps two images, or moves all images of a breast. A copy over
    the other side's image does none of these: accepting it would leave the original's breast without that view.

    Args:
        pairs: A newer and an older image that have the same pixels and different labels.
        views: The view of every image in the study.
    """
    remaining_views = {views[image] for image in views.keys() - {old for _, old in pairs}}
    unchanged_sides = {views[image].side for image in views.keys() - set(chain.from_iterable(pairs))}
    return {
        old
        for new, old in pairs
        if views[old].side is views[new].side or views[old] in remaining_views or views[old].side not in unchanged_sides
    }


def _records_correction(image: Candidate, other: Candidate) -> bool:
    """Return whether `image` cites `other` as its source, or else records a later change of label than `other`."""
    if _is_derived_from(image, other) != _is_derived_from(other, image):
        return _is_derived_from(image, other)
    # Archives coerce the patient attributes of each image as it arrives, which says nothing about its view.
    keywords = _PATIENT_KEYWORDS if image.view is other.view else _VIEW_KEYWORDS
    return _get_relabel_time(image.header, keywords) > _get_relabel_time(other.header, keywords)


def _has_different_acquisition_time(image: Candidate, other: Candidate) -> bool:
    return len(set(_get_comparable_times([image, other]).values())) > 1


def _is_derived_from(image: Candidate, other: Candidate) -> bool:
    references = [reference for keyword in _REFERENCE_KEYWORDS for reference in get_items(image.header, keyword)]
    source_uids = {get_text(reference, "ReferencedSOPInstanceUID") for reference in references}
    source_uids |= {get_text(old_values, "SOPInstanceUID") for _, old_values in _iter_modifications(image.header)}
    return other.instance_uid in source_uids - {"", image.instance_uid}


def _get_relabel_time(header: Dataset, keywords: Sequence[str]) -> datetime:
    """Return the time of the last change of `keywords` that `header` records, or `datetime.min` if there is none."""
    times = [
        modified_at
        for modified_at, old_values in _iter_modifications(header)
        if modified_at and any(keyword in old_values for keyword in keywords)
    ]
    return max(times, default=datetime.min)


def _iter_modifications(header: Dataset) -> Iterator[tuple[datetime | None, Dataset]]:
    """Yield the time and the replaced values of each modification that `header` records (PS3.3 C.12.1.1.9)."""
    for modification in get_items(header, "OriginalAttributesSequence"):
        for old_values in get_items(modification, "ModifiedAttributesSequence"):
            yield get_datetime(modification, "AttributeModificationDateTime"), old_values


# Acquisition sessions


def _find_earlier_set(candidates: Sequence[Candidate], preprocess: Preprocessor | None) -> list[Candidate]:
    """Return the `candidates` acquired before the last complete set of views that is a separate exam."""
    sessions = _split_at_gaps(candidates, _MIN_SESSION_GAP)
    for start in range(len(sessions) - 1, 0, -1):
        before, after = list(chain.from_iterable(sessions[:start])), list(chain.from_iterable(sessions[start:]))
        # A set that spans several sessions could be additional tiles, so it counts only after another complete set.
        is_new_set = _has_all_views(sessions[start]) or (_has_all_views(after) and _has_all_views(before))
        if is_new_set and _is_separate_exam(after, before, preprocess):
            return before
    return []


def _is_separate_exam(
    later: Sequence[Candidate], earlier: Sequence[Candidate], preprocess: Preprocessor | None
) -> bool:
    """Return whether `later`, which has all views, is an exam of its own, and so may be another patient's.

    It is not if it has no usable whole view, or if it or `earlier` lacks tiles that the other may contain.
    """
    has_usable_whole_view = any(_is_usable(image, preprocess) and not _is_tile(image, preprocess) for image in later)
    return has_usable_whole_view and not (_lacks_tiles(later, preprocess) or _lacks_tiles(earlier, preprocess))


def _lacks_tiles(images: Sequence[Candidate], preprocess: Preprocessor | None) -> bool:
    """Return whether `images` are all tiles, or include a tile that is the only image of its view."""
    tiles = [image for image in images if _is_tile(image, preprocess)]
    view_counts = Counter(image.view for image in images)
    return len(tiles) == len(images) or any(view_counts[tile.view] == 1 for tile in tiles)


def _is_received_out_of_order(earlier: Sequence[Candidate], later: Sequence[Candidate]) -> bool:
    """Return whether `earlier` is complete and arrived after `later`, as when two patients' sets are swapped."""
    if not _has_all_views(earlier):
        return False
    return min(image.arrival_round for image in earlier) > max(image.arrival_round for image in later)


def _get_session_notes(selected: Sequence[Candidate], decoded: Sequence[Candidate]) -> list[str]:
    """Return a note if the `selected` images, which include the `decoded` ones, may come from several sessions."""
    has_repeats = len(selected) > len({image.view for image in selected})
    if len(_split_at_gaps(selected, _MIN_SESSION_GAP if has_repeats else _MIN_VISIT_GAP)) > 1:
        return [MULTIPLE_SESSIONS_NOTE]
    counts = Counter(image.view for image in decoded)
    if all(counts[view] > 1 for view in View) and not _is_tiled_session(decoded):
        return [AMBIGUOUS_SETS_NOTE]
    return []


def _is_tiled_session(images: Sequence[Candidate]) -> bool:
    """Return whether the repeated views in `images` are tiles from one session, and not two sets of views.

    They are if every view has PartialView set, or if all images of one view precede all images of another.
    """
    if len({get_unit_name(image.header) for image in images}) > 1:
        return False
    if {image.view for image in images if is_marked_partial(image.header)} == set(View):
        return True
    times = _get_comparable_times(images)
    if len(set(times.values())) < len(images):  # exposures cannot be simultaneous, so the times are unreliable
        return False
    times_by_view = [[times[image] for image in images if image.view is view] for view in View]
    first_view_end, last_view_start = min(map(max, times_by_view)), max(map(min, times_by_view))
    return first_view_end < last_view_start


def _split_at_gaps(candidates: Sequence[Candidate], min_gap: timedelta) -> list[list[Candidate]]:
    """Return `candidates` in acquisition order, split wherever consecutive images are at least `min_gap` apart."""
    times = _get_comparable_times(candidates)
    chronological = sorted(candidates, key=times.__getitem__)
    groups = [chronological[:1]]
    for previous, candidate in pairwise(chronological):
        if times[candidate] - times[previous] >= min_gap:
            groups.append([])
        groups[-1].append(candidate)
    return groups


def _get_comparable_times(candidates: Sequence[Candidate]) -> dict[Candidate, datetime]:
    """Return the acquisition times of `candidates`. A date or time that any header lacks is ignored in all headers."""
    declared = {candidate: get_acquisition_date_and_time(candidate.header) for candidate in candidates}
    dates = {date_part for date_part, _ in declared.values()}
    has_dates = None not in dates
    has_times = all(time_part for _, time_part in declared.values()) and (has_dates or len(dates) == 1)
    return {
        candidate: datetime.combine(
            date_part if date_part and has_dates else date.min, time_part if time_part and has_times else time.min
        )
        for candidate, (date_part, time_part) in declared.items()
    }


def _has_all_views(images: Iterable[Candidate]) -> bool:
    return {image.view for image in images} == set(View)
