# shellcheck shell=sh disable=SC2034
# For backup.sh and restore.sh. It reads the scheduler's variables as the scheduler does, and sets
# $home, $blobs, and either $sqlite to a file or $postgres to a URL that holds no password.
set -eu
umask 077
export LC_ALL=C
fail() { echo "${0##*/}: $*" >&2; exit 1; }

folder() {
    case $1 in
    \~ | \~/*) realpath -m "$HOME${1#?}" ;;
    \~*) fail "write out the folder $1 in full" ;;
    *) realpath -m -- "$1" ;;
    esac
}

# The shell's own printf, so the text is on no command line.
percent_decoded() {
    rest=$1
    while plain=${rest%%\%[0-9a-fA-F][0-9a-fA-F]*} && [ "$plain" != "$rest" ]; do
        rest=${rest#"$plain"?}
        printf '%s%b' "$plain" "\\0$(printf %o "0x$(printf %.2s "$rest")")"
        rest=${rest#??}
    done
    printf %s "$rest"
}

home=$(folder "${GRAPHMILL_HOME:-${XDG_DATA_HOME:-$HOME/.local/share}/graphmill}")

blobs=${GRAPHMILL_BLOBS:-$home/blobs}
case ${blobs#file://} in
s3://*) fail "it copies only blobs that are in a folder, and these are in a bucket" ;;
*://*) fail "GRAPHMILL_BLOBS must be a folder" ;;
*) blobs=$(folder "${blobs#file://}") ;;
esac

sqlite='' postgres=''
case ${GRAPHMILL_DATABASE:-} in
'') sqlite=$home/graphmill.db ;;
sqlite:///*[?%]*) fail "give GRAPHMILL_DATABASE as sqlite:///FILE, with no ? or %" ;;
sqlite:///?*) sqlite=$(realpath -m -- "${GRAPHMILL_DATABASE#sqlite:///}") ;;
*[?\&]password=* | *[?\&]sslpassword=*)
    fail "a password in GRAPHMILL_DATABASE's query would be on a command line. Use PGPASSWORD, or PGSERVICE" ;;
postgres://* | postgresql://* | postgresql+psycopg://*)
    place=${GRAPHMILL_DATABASE#*://}
    # Every user of the box can read a command line.
    if password=$(printf %s "$place" | grep -oP '^(?![^@]*\?\w+=)[^:/]*:\K[^@]+(?=@)'); then
        PGPASSWORD=$(percent_decoded "$password") place=${place%%:*}@${place#*:*@}
        export PGPASSWORD
    fi
    postgres=postgresql://$place ;;
*) fail "GRAPHMILL_DATABASE must start with sqlite:/// or postgresql://" ;;
esac

# Checks the files in a folder against the hashes on standard input, and prints those that fail.
check() { (cd "$1" && sha256sum --check --strict --quiet); }
