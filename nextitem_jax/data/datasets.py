"""The papers' datasets by name: where each is published, and how its paper filters it."""

import dataclasses
import pathlib
import tarfile
from typing import Any

from nextitem_jax.data.interactions import Interactions
from nextitem_jax.data.read_options import Columns, Filters
from nextitem_jax.data.readers.loading import read_interactions
from nextitem_jax.errors import UserError, suggest_choices
from nextitem_jax.filesystem import open_atomic_writer


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    """A published dataset.

    Attributes:
        filters: the filters that turn the raw data into the paper's.
        url: the address of the file; None if users must obtain it themselves.
        sha256: the checksum of the file at `url`; None if unknown.
        archive_members: if `url` is a tar archive, the names that the data file may have, in order of preference.
        is_prepared: whether the file at `url` is already filtered.
        columns: the columns of the raw data.
    """

    filters: Filters
    url: str | None = None
    sha256: str | None = None
    archive_members: tuple[str, ...] = ()
    is_prepared: bool = False
    columns: Columns = dataclasses.field(default_factory=Columns)


_ATM_FILTERS = Filters(min_user_events=10)
_SASREC_FILTERS = Filters(min_user_events=5, min_item_events=5)
_AMAZON_URL = "https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/ratings_{}.csv"
_SASREC_URL = "https://raw.githubusercontent.com/kang205/SASRec/e3738967fddab206d6eeb4fda433e7a7034dd8b1/data/{}.txt"


def _make_sasrec_spec(file_stem: str, sha256: str) -> DatasetSpec:
    return DatasetSpec(_SASREC_FILTERS, _SASREC_URL.format(file_stem), sha256, is_prepared=True)


DATASETS = {
    "amazon-cellphone": DatasetSpec(_ATM_FILTERS, _AMAZON_URL.format("Cell_Phones_and_Accessories")),
    "amazon-tool": DatasetSpec(_ATM_FILTERS, _AMAZON_URL.format("Tools_and_Home_Improvement")),
    "amazon-clothing": DatasetSpec(_ATM_FILTERS, _AMAZON_URL.format("Clothing_Shoes_and_Jewelry")),
    "epinions": DatasetSpec(
        _ATM_FILTERS,
        "https://mcauleylab.ucsd.edu/public_datasets/data/epinions/epinions_data.tar.gz",
        archive_members=("epinions.json", "epinions.txt"),
    ),
    "amazon-beauty": _make_sasrec_spec("Beauty", "3cd3d56cee682f5118f22d0443d5d27116075c719ec83bfdfa3e45df33a95e12"),
    "beauty-5core": DatasetSpec(
        dataclasses.replace(_SASREC_FILTERS, k_core=True),
        "https://raw.githubusercontent.com/RUCAIBox/CIKM2020-S3Rec/2a81540ae18615d88ef88227b0c066e5b74781e5"
        "/data/Beauty.txt",
        "226cce9c3105299ca0db9615d7d3fb32b3175e90da43100ae352599f0f0107b8",
        is_prepared=True,
    ),
    "steam": dataclasses.replace(
        _make_sasrec_spec("Steam", "4df1f5feac169a522008956ba5a50fee4e9ce2c0c817cabfd463ac36df05f023"),
        columns=Columns(user="username"),
    ),
    "games": _make_sasrec_spec("Video", "b7376fe24430743f411dc7f567285657b2adb3f74361cc7ba0aee94f3024b651"),
    "ml-1m": _make_sasrec_spec("ml-1m", "b725f3acb3986fe3130bffd1e77a74d182a1f51799567a236dbd60270f95b0a2"),
    # Its paper states no filter, so it gets that of the paper's other datasets.
    "digikala": DatasetSpec(_SASREC_FILTERS, columns=Columns("ID_Customer", "ID_Item", "DateTime_CartFinalize")),
}


def get_dataset_spec(name: str) -> DatasetSpec:
    """Returns the entry of `DATASETS` for `name`, in any letter case."""
    if name.lower() not in DATASETS:
        raise UserError(f"There is no dataset {name!r}: {suggest_choices(name, DATASETS)}")
    return DATASETS[name.lower()]


def load_data_set(name: str, raw_file: Any = None, *, progress: bool = False) -> Interactions:
    """Loads a named dataset, prepared as in its paper.

    Args:
        name: a key of `DATASETS`, such as "ml-1m".
        raw_file: unfiltered data in any form that `read_interactions` accepts. By default the published file is
            downloaded once.
        progress: whether to show a progress bar for the download.

    Returns:
        The filtered dataset, which pins the papers' protocol.
    """
    return pin_paper_protocol(read_interactions(*resolve_dataset(name, raw_file, progress=progress)))


def pin_paper_protocol(data: Interactions) -> Interactions:
    """Returns `data` with "file-order" as its default for `Splitting.ties`, so that published results reproduce."""
    return dataclasses.replace(data, ties="file-order")


def resolve_dataset(name: str, raw_file: Any = None, *, progress: bool = False) -> tuple[Any, Columns, Filters]:
    """Returns the source, columns and filters that `load_data_set` passes to `read_interactions`."""
    spec = get_dataset_spec(name)
    if raw_file is not None:
        return raw_file, spec.columns, spec.filters
    path = download_dataset(name, progress=progress)
    if spec.is_prepared:
        return path, Columns(), Filters()
    return path, spec.columns, spec.filters


def download_dataset(name: str, *, progress: bool = False) -> str:
    """Returns the path of a published file, which is cached in the directory NEXTITEM_DATA or the user's cache."""
    import pooch  # takes a fifth of a second, which local files do not need

    spec = get_dataset_spec(name)
    manual_fix = f"obtain the raw file, and pass it as `raw_file` with `load_data_set.name={name!r}`."
    if spec.url is None:
        raise UserError(f"The dataset {name!r} has no public address: {manual_fix}")
    cache_directory = pooch.utils.cache_location(pooch.os_cache("nextitem-jax") / "data", "NEXTITEM_DATA")
    file_name = spec.url.rpartition("/")[-1]
    try:
        path = pooch.retrieve(spec.url, spec.sha256, file_name, cache_directory / name.lower(), progressbar=progress)
        return _extract_member(pathlib.Path(path), spec.archive_members) if spec.archive_members else path
    except (OSError, ValueError, EOFError, tarfile.TarError) as error:
        cause = "its checksum is wrong" if isinstance(error, ValueError) else str(error)[:100]
        raise UserError(f"Cannot download {spec.url} ({cause}): try again, or {manual_fix}") from error


def _extract_member(archive_path: pathlib.Path, member_names: tuple[str, ...]) -> str:
    """Extracts the first of `member_names` that is in the archive, in any directory, unless it is extracted already."""
    targets = [archive_path.with_name(name) for name in member_names]
    for target in targets:
        if target.exists():
            return str(target)
    with tarfile.open(archive_path) as archive:
        members = {pathlib.PurePath(member.name).name: member for member in archive if member.isfile()}
        for target in targets:
            if target.name in members and (content := archive.extractfile(members[target.name])):
                with open_atomic_writer(target) as file:
                    file.writelines(content)
                return str(target)
    raise FileNotFoundError(f"it does not contain {' or '.join(member_names)}")
