"""Reads and then writes with each client: python clients.py URL. It prints, as JSON, what each read gave."""

import asyncio
import io
import json
import socket
import ssl
import subprocess
import sys
import urllib.parse
import urllib.request

import aiohttp
import boto3.s3.transfer
import httpx
import requests


def with_urllib(url):
    assert urllib.request.urlopen(url, b"zeros").status == 200
    return urllib.request.urlopen(url).read()


def with_requests(url):
    with requests.Session() as session:  # Both go over one connection.
        session.get(url)
        session.put(url + "?signature=hidden", data=iter([b"zer", b"os"])).raise_for_status()
        return session.get(url).content


def with_httpx(url):
    httpx.delete(url).raise_for_status().json()
    return httpx.get(url).content


def with_aiohttp(url):
    async def both():
        async with aiohttp.ClientSession(raise_for_status=True, trust_env=True) as session:
            await session.patch(url, data=b"zeros")
            return await (await session.get(url)).read()

    return asyncio.run(both())


def with_boto3(url):
    keys = {"aws_access_key_id": "own", "aws_secret_access_key": "own", "region_name": "us-east-1"}
    client = boto3.client("s3", endpoint_url=url.rpartition("/")[0], **keys)
    client.put_object(Bucket="boto3", Key="model", Body=b"zeros")
    client.upload_fileobj(io.BytesIO(bytes(9 << 20)), "boto3", "model")  # It goes in parts.
    return client.get_object(Bucket="boto3", Key="model")["Body"].read()


def with_curl(url):
    subprocess.run(["curl", "-fsS", "-T", "-", url], input=b"zeros", check=True, stdout=subprocess.DEVNULL)
    return subprocess.check_output(["curl", "-fsS", url])


def with_wget(url):
    subprocess.run(["wget", "-qO/dev/null", "--post-data=zeros", url], check=True)
    return subprocess.check_output(["wget", "-qO-", url])


def with_socket(url):
    parts = urllib.parse.urlsplit(url)

    def ask(method, body):
        link = socket.create_connection((parts.hostname, parts.port))
        if parts.scheme == "https":
            link = ssl.create_default_context().wrap_socket(link, server_hostname=parts.hostname)
        head = f"{method} {parts.path} HTTP/1.0\r\nHost: {parts.netloc}\r\nContent-Length: {len(body)}\r\n\r\n"
        link.sendall(head.encode() + body)
        return link.makefile("rb").read().partition(b"\r\n\r\n")[2]

    ask("POST", b"zeros")
    return ask("GET", b"")


CLIENTS = {name.removeprefix("with_"): call for name, call in dict(vars()).items() if name.startswith("with_")}

if __name__ == "__main__":
    print(json.dumps({name: CLIENTS[name](f"{sys.argv[1]}/{name}").decode() for name in sys.argv[2:] or CLIENTS}))
