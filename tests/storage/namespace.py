"""A hierarchical namespace for the emulator, behind the class that gcsfs uses for one."""

from types import SimpleNamespace

from gcsfs.extended_gcsfs import ExtendedGcsFileSystem
from google.api_core import exceptions
from google.cloud.storage_control_v2 import Folder, StorageLayout

from minillm_jax._io.paths import bucket_of


class StorageControl(SimpleNamespace):
    """The gRPC service for folders."""

    async def get_storage_layout(self, **_):
        return StorageLayout(location_type="region", hierarchical_namespace={"enabled": True})

    async def get_folder(self, request, **_):
        self._named(request)
        return Folder(name=request.name)

    async def create_folder(self, request, **_):
        name = request.folder_id.rstrip("/") + "/"
        if name in self._folders():
            raise exceptions.AlreadyExists(name)
        self.emulator.folders |= {name[: at + 1] for at, x in enumerate(name) if x == "/"}

    async def delete_folder(self, request, **_):
        name = self._named(request)
        if any(
            x.startswith(name) and x != name for x in self._folders() | {*self.emulator.objects()}
        ):
            raise exceptions.FailedPrecondition("The folder is not empty.")
        self.emulator.folders.remove(name)

    async def list_folders(self, request, **_):
        async def pages():
            for name in sorted(x for x in self._folders() if x.startswith(request.prefix)):
                yield Folder(name=f"{request.parent}/folders/{name}")

        return pages()

    def _folders(self):
        with self.emulator.turn:
            self.emulator.note_folders()
            return set(self.emulator.folders)

    def _named(self, request):
        name = request.name.partition("/folders/")[2].rstrip("/") + "/"
        if name not in self._folders():
            raise exceptions.NotFound(name)
        return name


def with_namespace(emulator, monkeypatch):
    service, list_objects = StorageControl(emulator=emulator), emulator.storage.get_file_list

    async def client(_):
        return service

    def with_folders(bucket, prefix=None, delimiter=None, *more, **options):
        files, prefixes = list_objects(bucket, prefix, delimiter, *more, **options)
        inside = (x for x in emulator.folders if delimiter and x.startswith(prefix or ""))
        direct = {x for x in inside if x.removeprefix(prefix or "").count("/") == 1}
        return files, sorted({*prefixes} | direct)

    monkeypatch.setattr(emulator, "folders", set())
    monkeypatch.setattr(emulator.storage, "get_file_list", with_folders)
    monkeypatch.setattr(ExtendedGcsFileSystem, "_get_control_plane_client", client)
    monkeypatch.setattr(ExtendedGcsFileSystem, "_serves_control_api", lambda _: True)
    monkeypatch.setattr(bucket_of("gs://"), "_storage_layout_cache", {})
