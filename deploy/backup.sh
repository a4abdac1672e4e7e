#!/bin/sh
# Backs up a fleet while it works, and prints the backup's folder. docs/recovery.md says why it is safe.
#   backup.sh FOLDER
# It reads the scheduler's GRAPHMILL_HOME, GRAPHMILL_DATABASE and GRAPHMILL_BLOBS.
# shellcheck source-path=SCRIPTDIR source=settings.sh
. "$(dirname "$(realpath "$0")")/settings.sh"

[ $# = 1 ] || fail "give the folder that keeps the backups"
marks=$(cd "$blobs" 2>/dev/null && sha256sum fleet-* 2>/dev/null) ||
    fail "cannot read a fleet's blobs in $blobs. Use the scheduler's user and variables, or with Compose: docker compose run --rm backup"

mkdir -p "$1/blobs"
cd "$1"
exec 9>lock
flock --nonblock 9 || fail "another backup is being written to $PWD"
rm -rf draft
mkdir draft

sizes() { find -L "$1" -type f -printf '%P %s\n' | sort; }
new_or_resized() { sizes blobs >draft/held && sizes "$blobs" | comm -23 - draft/held | cut -d ' ' -f 1; }

# Earlier backups share the copies. So one is renamed into place whole, and replaces another only if
# it has the hash $2. A blob may be collected under cp: whether it was needed is checked below.
copy() {
    cp "$blobs/$1" draft/blob || return 0
    [ $# = 1 ] || [ "$(sha256sum <draft/blob)" = "$2  -" ] || return 0
    [ -d "blobs/${1%"${1##*/}"}" ] || mkdir -p "blobs/${1%/*}"
    mv -T draft/blob "blobs/$1"
}
copy_needed() { grep -Ff - draft/sums | while read -r hash location; do copy "$location" "$hash"; done; }

new_or_resized | while read -r location; do [ -e "blobs/$location" ] || copy "$location"; done
if [ -n "$postgres" ]; then
    pg_dump --format custom --file draft/graphmill.dump "$postgres"
    pg_restore --data-only --table blobs --file draft/rows draft/graphmill.dump
    awk -F '\t' '
        /^COPY / { n = split($0, word, /[(,)] ?/); for (i = 2; i < n; i++) at[word[i]] = i - 1 }
        NF > 1 && $at["ready"] == "t" { print $at["digest"] "  " $at["location"] }
        END { if (!at["ready"]) { print "backup.sh: the database has no table of blobs" >"/dev/stderr"; exit 1 } }
    ' draft/rows >draft/sums
else
    sqlite3 -readonly "$sqlite" "VACUUM INTO 'draft/graphmill.db'"
    sqlite3 draft/graphmill.db "SELECT digest || '  ' || location FROM blobs WHERE ready" >draft/sums
fi
echo "$marks" >>draft/sums
new_or_resized | copy_needed

if ! check blobs <draft/sums >draft/failed 2>/dev/null; then
    cut -d : -f 1 draft/failed | copy_needed
    check blobs <draft/sums >&2 || fail "a blob is missing or damaged, so this is no backup. Run it again"
fi
rm -f draft/blob draft/failed draft/held draft/rows

for token in token worker-token; do [ ! -e "$home/$token" ] || cp "$home/$token" draft; done
checksums=$(cd draft && sha256sum -- *)
echo "$checksums" >draft/checksums
name=$(date -u +%Y%m%dT%H%M%SZ)
sync --file-system blobs draft
mv -T draft "$name"
sync .
echo "$PWD/$name"
