"""Large images do not delay small ones."""

import pytest
from PIL import Image

from tests.support.images import encode_image, make_encoded_image
from tests.support.server import create_thread_pool, start_cpu_server, wait_until

LARGE_IMAGE_COUNT = 16


@pytest.mark.parametrize("request_count", [1, LARGE_IMAGE_COUNT])
def test_pipeline_runs_small_image_before_queued_large_images(bundle, request_count):
    # As with 200 megapixels under the default limit, one of these fits the pixel budget at a time.
    large_image = encode_image(Image.new("RGB", (4000, 3000)))
    files = [("file", large_image)] * (LARGE_IMAGE_COUNT // request_count)
    with start_cpu_server(bundle, max_megapixels=12.5) as service, create_thread_pool() as clients:
        (worker,) = service.list_workers()
        worker.suspend()
        large_requests = [clients.submit(service.detect, files=files) for _ in range(request_count)]
        wait_until(lambda: service.get_metric("queue_depth") == LARGE_IMAGE_COUNT)
        small_request = clients.submit(service.detect_one, make_encoded_image())
        wait_until(lambda: service.get_metric("queue_depth") == LARGE_IMAGE_COUNT + 1)
        worker.resume()
        small_request.result()
        assert service.get_metric("queue_depth") > LARGE_IMAGE_COUNT // 2
        assert {request.result().status_code for request in large_requests} == {200}
