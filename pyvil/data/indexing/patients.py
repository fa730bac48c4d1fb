"""Keeping the images of one patient together."""

import pandas as pd

from pyvil.data.decoding.dicom_files import patient_id
from pyvil.data.decoding.formats import is_dicom
from pyvil.data.examples import ImageFile
from pyvil.data.indexing.index import Data
from pyvil.errors import listing, warn


def group_by_patient(data: Data) -> Data:
    """Fill in, for each DICOM file of ``data`` that has no group, its patient id."""
    ids = {
        index: found
        for index, (example, _, _, _, group, _) in enumerate(data.rows)
        if not group and isinstance(example, ImageFile) and is_dicom(example.path)
        if (found := patient_id(example.path))
    }
    patients = pd.Series(ids, dtype=object)
    by_domain = patients.groupby(data.table["domain"].loc[patients.index])
    # An anonymiser gives everyone one id, and a single group could not be split.
    if placeholders := [name for name, ids in by_domain if len(ids) > 1 and ids.nunique() == 1]:
        warn(
            f"all DICOM files of {listing(placeholders)} have one patient id, so it is not used "
            "as the group. If a patient has several images, give their group in a manifest."
        )
    kept = patients[~data.table["domain"].loc[patients.index].isin(placeholders)]
    data.table.loc[kept.index, "group"] = kept
    return data
