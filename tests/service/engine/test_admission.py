from hypothesis import given
from hypothesis import strategies as st

from deformserve.service.engine.admission import AdmissionController
from deformserve.service.schemas.errors import OverloadedError
from deformserve.service.settings import MEGABYTE


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(0, 40), st.booleans()), max_size=40))
def test_admission_controller_enforces_limits_and_releases_all_capacity(operations):
    admission = AdmissionController(16, 64 * MEGABYTE)
    reservations = [admission.create_reservation() for _ in range(4)]
    for index, image_count, megabytes, should_release in operations:
        try:
            reservations[index].reserve_capacity(image_count, megabytes * MEGABYTE)
        except OverloadedError:
            should_release = True
        assert (admission.image_count <= 16, admission.byte_count <= 64 * MEGABYTE) == (True, True)
        if should_release:
            with reservations[index]:
                reservations[index] = admission.create_reservation()
    for reservation in reservations:
        with reservation:
            pass
    admission.create_reservation().reserve_capacity(16, 64 * MEGABYTE)
