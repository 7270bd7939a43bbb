"""The times that a cron expression stands for."""

from datetime import datetime

import pytest

from router.wire.timetable import Timetable


def times(cron, start, hours, zone="UTC"):
    """Each as a schedule finds it: by waiting for the next, and then taking the latest."""
    timetable, moment = Timetable.read(cron, None, zone), datetime.fromisoformat(start).timestamp()
    end, found = moment + 3_600 * hours, []
    while (due := timetable.after(moment)) < end:
        found.append(timetable.show(moment := timetable.latest(due, due + 0.1)))
    return found


@pytest.mark.parametrize(
    ("weekdays", "days"),
    [
        ("SAT-SUN", "Sat Sun"),
        ("MON-SUN", "Mon Tue Wed Thu Fri Sat Sun"),
        ("wed,6-0", "Wed Sat Sun"),
        ("mon-sun/3", "Mon Thu Sun"),
        ("SUN-SUN", "Sun"),
        ("sun-tue", "Mon Tue Sun"),
    ],
)
def test_a_range_of_weekdays_may_end_on_sunday(weekdays, days):
    week = times(f"0 9 * * {weekdays}", "2027-01-04T00:00Z", 7 * 24)
    assert [f"{datetime.fromisoformat(time):%a}" for time in week] == days.split()


@pytest.mark.parametrize(
    ("cron", "first"),
    [
        ("@midnight", "2027-01-05T00:00"),
        ("@Annually", "2028-01-01T00:00"),
        ("*/60 * * * *", "2027-01-04T13:00"),
        ("*/45 * * * *", "2027-01-04T12:45"),
        ("0 */24 * * *", "2027-01-05T00:00"),
        ("0 0 1 */12 *", "2028-01-01T00:00"),
    ],
)
def test_names_and_steps_that_fit_their_field_are_accepted(cron, first):
    timetable = Timetable.read(cron, None, "utc")
    after = timetable.after(datetime.fromisoformat("2027-01-04T12:00Z").timestamp())
    assert timetable.show(after) == f"{first}:00+00:00"


@pytest.mark.parametrize(
    ("cron", "spring", "autumn"),
    [
        ("30 2 * * *", "03:00+02", "02:30+02"),
        ("0,30 2 * * *", "03:00+02", "02:00+02 02:30+02"),
        ("*/30 2 * * *", "", "02:00+02 02:30+02 02:00+01 02:30+01"),
        ("@hourly", "01:00+01 03:00+02 04:00+02", "02:00+02 02:00+01 03:00+01"),
    ],
)
def test_the_nights_when_the_clocks_change_are_as_the_manual_says(cron, spring, autumn):
    for evening, expected in (("2027-03-27T23:45Z", spring), ("2027-10-30T23:45Z", autumn)):
        night = times(cron, evening, 3, "Europe/Berlin")
        assert [time[11:16] + time[19:22] for time in night] == expected.split()
