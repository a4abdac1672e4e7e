#!/bin/sh
# Restores a backup, with the schedulers and workers stopped. It overwrites nothing.
#   restore.sh [--check] FOLDER/20270101T030000Z
# With --check it only says whether the backup is whole, and the fleet may be running.
# It reads the scheduler's GRAPHMILL_HOME, GRAPHMILL_DATABASE and GRAPHMILL_BLOBS.
# shellcheck source-path=SCRIPTDIR source=settings.sh
. "$(dirname "$(realpath "$0")")/settings.sh"

only_check=false
if [ "${1:-}" = --check ]; then only_check=true && shift; fi
{ [ $# = 1 ] && [ -f "$1/checksums" ]; } ||
    fail "give a folder that backup.sh printed, after any --check; got '$*'"
backup=$(realpath "$1")

check "$backup" <"$backup/checksums" >&2 || fail "the backup is damaged"
[ -z "$postgres" ] || [ -f "$backup/graphmill.dump" ] ||
    fail "this backup is of SQLite, and GRAPHMILL_DATABASE names PostgreSQL"
if $only_check; then
    check "$backup/../blobs" <"$backup/sums" >&2 || fail "the backup is damaged"
    echo "$backup is whole"
    exit
fi

if [ -n "$sqlite" ]; then
    [ -f "$backup/graphmill.db" ] || fail "this backup is of PostgreSQL, so set GRAPHMILL_DATABASE"
    # SQLite would apply another database's log to this one.
    for file in "$sqlite" "$sqlite-wal" "$sqlite-shm" "$sqlite-journal"; do
        [ ! -e "$file" ] || fail "there is a database already, or a part of one: move $file away"
    done
fi
mkdir -p "$home" "$blobs"
[ -z "$(ls -A "$blobs")" ] || fail "$blobs is not empty"

place() { mkdir -p "${2%/*}"; cp "$1" "$2.draft"; sync "$2.draft"; mv -T "$2.draft" "$2"; sync "${2%/*}"; }

# A restore that fails leaves the folder empty, so that it can be repeated.
trap 'find "$blobs" -mindepth 1 -delete' EXIT
(cd "$backup/../blobs" && cut -c 67- "$backup/sums" | xargs cp --parents --target-directory "$blobs") ||
    fail "the backup's blobs could not all be copied"
check "$blobs" <"$backup/sums" >&2 || fail "the backup is damaged"
sync --file-system "$blobs"
for token in token worker-token; do
    [ -e "$backup/$token" ] || continue
    [ -e "$home/$token" ] || place "$backup/$token" "$home/$token"
    [ "$(cat "$home/$token")" = "$(cat "$backup/$token")" ] ||
        echo "restore.sh: $home/$token is kept, and differs from $backup/$token" >&2
done
if [ -n "$postgres" ]; then
    pg_restore --single-transaction --no-owner --dbname "$postgres" "$backup/graphmill.dump"
else
    place "$backup/graphmill.db" "$sqlite"
fi
trap - EXIT
