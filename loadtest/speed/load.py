"""An HTTP load generator that sends pre-encoded requests, so that it uses little CPU itself."""

import asyncio
import time

import uvloop


def encode_request(path, body, content_type):
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


async def _send_request(reader, writer, request):
    """Send `request` and read its response. Raise unless the status is 2xx."""
    writer.write(request)
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    body = await reader.readexactly(int(head.split(b"content-length:")[1].split(b"\r")[0]))
    if not head.startswith(b"http/1.1 2"):
        raise RuntimeError(f"{head[:12].decode()}: {body[:300].decode()}")


def send_requests(port, requests, connection_count=1, rate=None):
    """Send each of the encoded `requests` once, and return the latencies in seconds.

    With `rate`, in requests per second, each request has a scheduled time from which its latency
    is measured. That avoids coordinated omission: a stall counts in every request that it delays.
    """
    latencies, queue = [], enumerate(requests)

    async def run_connection(start_time):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, request in queue:
            scheduled_time = start_time + index / rate if rate else time.perf_counter()
            if rate:
                await asyncio.sleep(scheduled_time - time.perf_counter())
            await _send_request(reader, writer, request)
            latencies.append(time.perf_counter() - scheduled_time)
        writer.close()

    async def run_connections():
        start_time = time.perf_counter() + 0.05
        await asyncio.gather(*(run_connection(start_time) for _ in range(connection_count)))

    uvloop.run(run_connections())
    return latencies
